"""Writes a folder of files that every later release must open. Run it once for a new format.

python tests/stored/make.py tests/stored/v2

Never run it over an existing folder: test_compatibility.py is there to read old files.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import paceline as pl
from paceline.rllib import PPOConfig

TINY = {"hidden": [4], "batch_size": 16}
ROLLOUTS, REPLAY = TINY | {"rollout_steps": 32}, TINY | {"warmup_steps": 32, "replay_size": 500}
RUNS = {
    "ppo": ("CartPole-v1", pl.PPO(**ROLLOUTS, memory=4, rnd=0.1, rnd_hidden=[4])),
    "dqn": ("CartPole-v1", pl.DQN(**REPLAY, prioritized=True)),
    "sac": ("Pendulum-v1", pl.SAC(**REPLAY)),
}
QUIET = {"envs": 2, "workers": 1, "preset": False, "progress": False}


def main():
    for name, (env, algo) in RUNS.items():
        with pl.Trainer(env, algo, steps=128, report_every=32, out=name, **QUIET) as trainer:
            for report in trainer:
                if report.steps == 32:
                    trainer.set(lr=5e-4)
    pl.load("sac").save("agent.safetensors")
    pl.record("dqn", "play.episodes", episodes=2)
    search = {"lr": [1e-3, 1e-2]}
    pl.sweep("CartPole-v1", "ppo", search=search, steps=64, out="sweep", **ROLLOUTS, **QUIET)
    config = PPOConfig().environment("CartPole-v1")
    config.training(train_batch_size=32, minibatch_size=16, model={"fcnet_hiddens": [4]})
    (algo := config.build()).train()
    algo.save_to_path("rllib")
    algo.stop()

    expected = {}
    for name in RUNS:
        agent = pl.load(name)
        obs = np.random.default_rng(0).normal(size=(4, agent.spec.inputs["obs"].size))
        actions = [agent.step(x, deterministic=True)[0] for x in obs]
        expected[name] = {"obs": obs.tolist(), "actions": np.array(actions).tolist()}
        expected[name]["values"] = [agent.value(x) for x in obs]
    expected["returns"] = list(pl.read_episodes("play.episodes").returns)
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for pattern in "status.json", "*.log", "events.out.*", ".lock*":  # These name the machine.
        for path in Path().rglob(pattern):
            path.unlink()
    for path in Path().rglob("events.jsonl"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    main()
