"""`agent.act` on one CartPole observation (2x64), beside Stable-Baselines3's `predict`.

python benchmarks/acting.py PYTHON    # an interpreter that has stable-baselines3
"""

import statistics
import sys

import common

GOAL_SECONDS, GOAL_RATIO = 60e-6, 3
TIMER = """
import timeit, gymnasium
env = gymnasium.make("CartPole-v1")
obs = env.reset()[0]
{}
print(min(timeit.repeat(lambda: act(obs), number=2000, repeat=7)) / 2000)
"""
OURS = "import paceline; act = paceline.PPO().build(env.observation_space, env.action_space).act"
THEIRS = "import stable_baselines3; act = stable_baselines3.PPO('MlpPolicy', env).predict"


def main(peer_python: str) -> None:
    contenders = (sys.executable, OURS), (peer_python, THEIRS)
    turns = [
        [float(common.output_of([python, "-c", TIMER.format(code)])) for python, code in contenders]
        for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    verdicts = common.Verdicts()
    text = f"act takes {1e6 * ours:.0f} us, and Stable-Baselines3's predict {1e6 * theirs:.0f} us"
    verdicts.add(ours <= max(GOAL_SECONDS, theirs / GOAL_RATIO), text)
    verdicts.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
