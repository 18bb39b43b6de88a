"""Several runs in one process. Nothing needs closing, and only the first compiles."""

import paceline as pl

returns = {}
for lr in (1e-5, 1e-4, 3e-3):
    for report in pl.Trainer("CartPole-v1", pl.PPO(lr=lr), steps=16_000, progress=False):
        returns[lr] = report.return_mean
        if report.return_mean >= 100:
            break  # The abandoned trainer ends its own workers.
    print(f"lr={lr}: return {returns[lr]:.0f} after {report.steps:,} steps")

print("Return:", max(returns.values()))
