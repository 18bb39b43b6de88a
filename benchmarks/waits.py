"""The longest wait between two steps, measured inside the env, under a heavy learner.

python benchmarks/waits.py [WORD...]    # only the cases whose names contain a WORD

Six envs, 3x512 networks, batches of 2,048, with checkpoints and evaluation on.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import common
import envs

LIMITS = {"exact": 0.35, "realtime": 0.1}
COMMON = {"envs": 6, "hidden": [512] * 3, "batch_size": 2048, "eval_episodes": 2}
ALGOS = {
    "ppo": {"rollout_steps": 20_480, "epochs": 3, "steps": 3 * 20_480, "eval_every": 20_480},
    "sac": {"updates_per_step": 0.05, "warmup_steps": 1000, "steps": 2500, "eval_every": 500},
    "a2c": {"hidden": [64, 64], "rollout_steps": 20_480, "epochs": 100, "steps": 4 * 20_480}
    | {"eval_every": 20_480},
}
PAIRS = {"ppo and ppo": {"steps": 4 * 20_480 + 6000}, "ppo and sac": {"steps": 2 * 20_480 + 3000}}
CASES = {
    "ppo exact": ("ppo", "exact", 1024, False),
    "a2c exact, 2x64, acting in the workers": ("a2c", "exact", 1024, False),
    "sac exact, small replay": ("sac", "exact", 1024, False),
    "sac exact, saving 2 GB": ("sac", "exact", 1024, True),
    "two policies, ppo and ppo": ("ppo and ppo", "exact", 1024, False),
    "two policies, ppo and sac": ("ppo and sac", "exact", 1024, False),
    "ppo realtime": ("ppo", "realtime", 1024, False),
    "sac realtime, small replay": ("sac", "realtime", 1024, False),
    "sac realtime, saving 2 GB": ("sac", "realtime", 1024, True),
    "ppo realtime, one core": ("ppo", "realtime", 1, False),
    "sac realtime, one core": ("sac", "realtime", 1, False),
    "sac realtime, one core, saving 2 GB": ("sac", "realtime", 1, True),
}


def fill_replay(trainer, size: float) -> None:
    """Collecting this much would take hours at this pace, so it is put there directly."""
    from paceline.core.rows import blank_segment

    segment = blank_segment(trainer.agent.spec, trainer.agent.memory, 100_000)
    segment.rows["obs"] = 1
    buffer = trainer._run.training.parts.learners["agent"].buffer
    for _ in range(int(size / sum(part.nbytes for part in segment)) + 1):
        buffer.extend(segment)
    buffer.skip_new()


def two_policies(pair: str) -> dict:
    """One agent of each in every env. SAC begins to learn shortly before PPO's first update."""
    large = {key: COMMON[key] for key in ("hidden", "batch_size")}
    own = {
        "ppo": {"rollout_steps": 20_480, "epochs": 3},
        "sac": {"updates_per_step": 0.05, "warmup_steps": 20_000},
    }
    algos = zip(("red", "blue"), pair.split(" and "), strict=True)
    policies = {name: {"algo": algo, **large, **own[algo]} for name, algo in algos}
    return {"policies": policies, "eval_every": 21_000, **PAIRS[pair]}


def measure(name: str, folder: Path) -> None:
    """In a process of its own, whose cores are set before JAX starts."""
    algo, pace, cores, is_large = CASES[name]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import paceline as pl

    env, kwargs = envs.Synthetic, {"waits": str(folder), "size": 64 if is_large else 24}
    settings = COMMON | (two_policies(algo) if algo in PAIRS else {"algo": algo, **ALGOS[algo]})
    settings |= {"pace": pace, "checkpoint_every": settings["eval_every"]}
    if algo in PAIRS:
        env, kwargs["agents"] = envs.Scene, ["red", "blue"]
    if pace == "realtime":  # As a simulator at a fixed rate, so that the run spans many updates.
        kwargs["sleep"] = 0.001 if algo == "sac" else 0
    if is_large:
        settings |= {"replay_size": 8_000_000, "steps": 10**6, "report_every": 100}
        settings |= {"checkpoint_every": 200, "eval_every": 200}
        settings["warmup_steps"] = 0  # The replay is already full.
    out = folder / "run"
    with pl.Trainer(env, env_kwargs=kwargs, out=out, progress=False, **settings) as trainer:
        if is_large:
            fill_replay(trainer, 2e9)
        for _ in trainer:
            if is_large and any(out.glob("checkpoints/step-*")):
                break
    stored = sum(path.stat().st_size for path in out.rglob("*.safetensors"))
    assert stored > 2e9 or not is_large
    waits = [float(path.read_text()) for path in folder.glob("*.wait")]
    assert len(waits) >= COMMON["envs"]
    print(json.dumps({"wait": max(waits), "updates": trainer.summary["updates"]}))


def main() -> None:
    verdicts = common.Verdicts()
    for name, (_, pace, *_) in common.selected(CASES).items():
        with tempfile.TemporaryDirectory() as folder:
            result = json.loads(common.output_of([sys.executable, __file__, "--in", folder, name]))
        text = f"{name}: {result['wait']:.3f} s (limit {LIMITS[pace]}; {result['updates']} updates)"
        verdicts.add(result["wait"] <= LIMITS[pace], text)
    verdicts.exit()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        measure(sys.argv[3], Path(sys.argv[2]))
    else:
        main()
