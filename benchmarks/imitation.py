"""Learning from recordings, and from learned rewards.

python benchmarks/imitation.py REFERENCE [WORD...]

REFERENCE holds a stand-in game with its demonstrations and trainer files, and an RLlib recording.
"""

import itertools
import json
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import common
import gymnasium as gym

import paceline as pl

SEEDS = (0, 1, 2)


def cloning(reference: Path, folder: Path) -> tuple[bool, str]:
    scores, demos = [], reference / "rllib" / "cartpole_expert.json"
    for run in folder / "from_rllib", folder / "from_own":
        common.train(run, "CartPole-v1", "--algo", "bc", "--demos", demos)
        scores.append(common.evaluate(run))
        demos = run.with_suffix(".episodes")
        common.output_of([*common.PACELINE, "record", run, "--episodes", 10, "--out", demos])
    return min(scores) >= 475, f"{scores[0]} from RLlib's file, {scores[1]} from its own recording"


def offline_dqn(reference: Path, folder: Path) -> tuple[bool, str]:
    env, path = gym.make("CartPole-v1"), folder / "random.episodes"
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    with pl.EpisodeWriter(path, env.observation_space, env.action_space) as writer:
        for _ in range(20_000):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            writer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs
    recorded, scores = statistics.fmean(pl.read_episodes(path).returns), []
    for seed in SEEDS:
        common.train(
            folder / str(seed), "CartPole-v1", "--algo=dqn", "--demos", path, "--seed", seed
        )
        scores.append(common.evaluate(folder / str(seed)))
    return min(scores) >= 5 * recorded, f"{scores}, from play that scored {recorded:.1f}"


def mixed_quality(reference: Path, folder: Path) -> tuple[bool, str]:
    """Narrow data: the likeliest actions of a poor agent, and fewer of a good one."""
    demos, scores = folder / "demos", {"bc": [], "iql": []}
    for name, steps, episodes in ("poor", 2000, 80), ("good", 12_000, 20):
        common.train(folder / name, "Pendulum-v1", "--algo=sac", "--steps", steps)
        flags = "--episodes", episodes, "--seed", 1000, "--out", demos / f"{name}.episodes"
        common.output_of([*common.PACELINE, "record", folder / name, *flags])
    for algo, seed in itertools.product(scores, SEEDS):
        flags = "--algo", algo, "--demos", demos, "--seed", seed, "--steps", 20_000
        common.train(run := folder / f"{algo}{seed}", "Pendulum-v1", *flags)
        scores[algo].append(round(common.evaluate(run)))
    recorded = statistics.fmean(pl.read_episodes(demos).returns)
    return min(scores["iql"]) > max(scores["bc"]), f"{scores}, from play that scored {recorded:.0f}"


def sparse(**signal: float):
    def case(reference: Path, folder: Path) -> tuple[bool, str]:
        scores, flags = [], ["--steps", 200_000, *common.flags("--set", signal)]
        for seed in SEEDS:
            common.train(folder / str(seed), common.env("Serpent"), *flags, "--seed", seed)
            scores.append(common.evaluate(folder / str(seed)))
        return scores == [1 if signal else 0] * len(SEEDS), f"{scores}"

    return case


def in_game(reference: Path, folder: Path, text: str, arguments: str) -> dict:
    """The game's own report on a run of this trainer file."""
    (folder / "a.yaml").write_text(text.replace("Demos/", str(folder / "Demos")))
    game = ["--env", reference / "game" / "Game", "--env-args", *arguments.split()]
    flags = "--seed=0", "--force", "--results-dir", folder, *game, "--report", folder / "report"
    common.output_of([*common.PACELINE, "mlagents", folder / "a.yaml", *flags])
    return json.loads((folder / "report").read_text())


def copy_demos(reference: Path, folder: Path, steps: int = 1) -> int:
    demo = reference / "mlagents" / "expert.demo"
    (folder / "Demos").mkdir()
    for number in range(-(-steps // pl.read_episodes(demo).steps)):
        shutil.copy(demo, folder / "Demos" / f"{number}.demo")
    return pl.read_episodes(folder / "Demos").steps


def alone(block: str, steps: int = 150_000):
    """The small PPO file, with the game's reward replaced by `block`."""

    def case(reference: Path, folder: Path) -> tuple[bool, str]:
        copy_demos(reference, folder)
        text = (reference / "mlagents" / "configs" / "small_ppo.yaml").read_text()
        text = text.replace("max_steps: 50000", f"max_steps: {steps}") + block
        reached = in_game(reference, folder, text, "--agents 24")["reached_last_100"]
        return reached >= 0.9, f"{reached:.0%} of targets"

    return case


def driver(reference: Path, folder: Path) -> tuple[bool, str]:
    shown = copy_demos(reference, folder, 100_000)
    text = (reference / "mlagents" / "configs" / "driver_sac_gail.yaml").read_text()
    text = text.replace("init_steps: 500000", "init_steps: 2000").replace("50000000", "14000")
    plain = re.sub(r"( +)(behavioral_cloning|gail):\n(\1 .*\n)+", "", text)
    ours, theirs = (in_game(reference, folder, x, "--behavior Driver") for x in (text, plain))
    rates = [report["agent_steps"] / report["seconds"] for report in (ours, theirs)]
    return ours["wait_max_s"] <= 0.1 and rates[0] >= rates[1] / 2, (
        f"longest wait {ours['wait_max_s']:.2f} s, {rates[0]:.0f} steps/s against {rates[1]:.0f} "
        f"without cloning and GAIL, with {shown:,} demonstrated steps"
    )


CASES = {
    "cloning CartPole": cloning,
    "offline DQN": offline_dqn,
    "IQL and cloning, on mixed play": mixed_quality,
    "sparse, plain PPO (must fail)": sparse(),
    "sparse, curiosity": sparse(curiosity=1.0),
    "sparse, RND": sparse(rnd=1.0),
    "game, cloning alone": alone(
        "    reward_signals: {extrinsic: {strength: 0}}\n"
        "    behavioral_cloning: {demo_path: Demos/}\n",
        steps=50_000,
    ),
    "game, GAIL alone": alone(
        "    reward_signals: {gail: {demo_path: Demos/, use_actions: true}}\n"
    ),
    "game, GAIL without actions": alone("    reward_signals: {gail: {demo_path: Demos/}}\n"),
    "game, GAIL with a bottleneck": alone(
        "    reward_signals: {gail: {demo_path: Demos/, use_actions: true, use_vail: true}}\n"
    ),
    "driver, SAC with cloning and GAIL": driver,
}


def main(reference: Path) -> None:
    verdicts = common.Verdicts()
    for name, case in common.selected(CASES).items():
        with tempfile.TemporaryDirectory() as folder:
            is_met, text = case(reference, Path(folder))
        verdicts.add(is_met, f"{name}: {text}")
    verdicts.exit()


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)).absolute())
