"""Learning, repeatability, export and speed on a GPU.

python benchmarks/gpu.py [WORD...]    # only the cases whose names contain a WORD

Each "learn" case is trained twice on the GPU, on 0 and 2 workers, with nothing compiled in common.
It is then exported there, and evaluated on the CPU. Each "speed" case runs on both devices in turn.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common

QUADRANTS = common.env("Quadrants")
IMAGES = {"env": QUADRANTS, "steps": 4096, "rollout_steps": 512}
LEARNING = {  # The settings, and the least return.
    "learn PPO": ({"env": "CartPole-v1", "steps": 50_000}, 475),
    "learn DQN": ({"env": "CartPole-v1", "algo": "dqn", "steps": 50_000}, 475),
    "learn SAC": ({"env": "Pendulum-v1", "algo": "sac", "steps": 8000}, -200),
    "learn PPO, GRU": ({"env": common.env("Junction"), "steps": 30_000, "memory": 32}, 0.8),
    "learn PPO, Nature CNN": (IMAGES, 9),
    "learn PPO, ResNet": (IMAGES | {"cnn": "resnet"}, 9),
    "learn PPO, bfloat16": (IMAGES | {"precision": "bfloat16"}, 9),
    "learn DQN, Nature CNN": ({"env": QUADRANTS, "algo": "dqn", "steps": 4096, "gamma": 0.5}, 9),
    "learn DreamerV3": ({"env": common.env("Junction"), "algo": "dreamerv3", "steps": 10_000}, 0.8),
}
if importlib.util.find_spec("gymnax"):
    LEARNING["learn PPO, gymnax"] = {"env": "gymnax:CartPole-v1", "steps": 100_000}, 475
if importlib.util.find_spec("torch"):
    LEARNING["learn PPO, PyTorch"] = IMAGES | {"encoder": f"{common.HERE / 'modules.py'}:OnGpu"}, 9

LARGE = {"hidden": [512] * 3, "batch_size": 2048}
SPEED = {
    "speed PPO, 2x64": {"env": "CartPole-v1", "steps": 100_000},
    "speed SAC, 2x256": {"env": "Pendulum-v1", "algo": "sac", "steps": 3000},
    "speed SAC, 3x512": {"env": "Pendulum-v1", "algo": "sac", "steps": 600, "warmup_steps": 200}
    | LARGE,
    "speed PPO, Nature CNN": IMAGES | {"steps": 8192},
    "speed PPO, ResNet": IMAGES | {"steps": 2048, "cnn": "resnet"},
}


def paceline(*arguments: object, **environment: str) -> str:
    """The command's output. Raises CalledProcessError if it fails."""
    command = [*common.PACELINE, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": common.LONGEST_SECONDS}
    return subprocess.run(command, env=os.environ | environment, check=True, **options).stdout


def train(out: Path, settings: dict) -> dict:
    """With a compile cache of its own. Returns the summary."""
    paceline("train", *common.flags("--set", settings), "--out", out, XDG_CACHE_HOME=f"{out}-cache")
    return json.loads((out / "summary.json").read_text())


def check_learning(name: str) -> tuple[bool, str]:
    settings, least = LEARNING[name]
    with tempfile.TemporaryDirectory() as folder:
        run, settings = Path(folder, "run"), settings | {"device": "gpu"}
        try:
            first = train(Path(folder, "first"), settings | {"workers": 0})
            second = train(run, settings | {"workers": 2})
            paceline("export", run, "--out", Path(folder, "policy.onnx"))
            evaluation = paceline("evaluate", run, "--json", JAX_PLATFORMS="cpu")
        except subprocess.CalledProcessError as error:
            return False, f"{name}: paceline {error.cmd[3]} failed:\n{error.stderr[-2000:]}"
    score = json.loads(evaluation)["return_mean"]
    repeats = first["weights_sha256"] == second["weights_sha256"]
    text = f"{name}: return {score:.4g}, {'the same' if repeats else 'different'} weights, exported"
    return score >= least and repeats, text


def time_on(device: str, settings: dict) -> str:
    """The rate is that of the run's second half, when compiling and warm-up are over."""
    with tempfile.TemporaryDirectory() as folder:
        run, half = Path(folder, "run"), settings["steps"] // 2
        summary = train(run, settings | {"device": device, "report_every": half})
        middle, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    rate = (last["steps"] - middle["steps"]) / (last["seconds"] - middle["seconds"])
    return f"{device}: {rate:,.0f} steps/s, longest wait {summary['longest_env_wait_s']:.2f} s"


def main() -> None:
    probe = "import jax; print(jax.devices('gpu')[0].device_kind, 'with JAX', jax.__version__)"
    print(common.output_of([sys.executable, "-c", probe]), end="", flush=True)
    verdicts = common.Verdicts()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for verdict in pool.map(check_learning, common.selected(LEARNING)):
            verdicts.add(*verdict)
    for name, settings in common.selected(SPEED).items():
        print(f"| {name} | {time_on('gpu', settings)} | {time_on('cpu', settings)} |", flush=True)
    verdicts.exit()


if __name__ == "__main__":
    main()
