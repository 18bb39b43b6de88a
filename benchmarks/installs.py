"""Does it work as installed? For each interpreter, from a wheel and from the git URL of HEAD.

python benchmarks/installs.py PYTHON...
python benchmarks/installs.py --lowest PYTHON [PYTEST_ARGUMENT...]

The second runs the tests with each direct dependency at its lower bound.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.request import urlopen

import common

ROOT = common.HERE.absolute().parent
TRAIN = "train CartPole-v1 --algo dqn --out run --resume --steps"


def environment(python: str, *requirements: object) -> Path:
    """The folder of programs of a new one, in the current folder."""
    common.output_of([python, "-m", "venv", "--clear", "venv"])
    programs = Path("venv/bin").absolute()
    common.output_of([programs / "pip", "install", "--no-compile", *requirements])
    return programs


def serves_its_page(paceline: Path) -> bool:
    command = [paceline, "dashboard", "run", "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with urlopen(server.stdout.readline().split()[-1], timeout=60) as response:
                return b"Training return" in response.read()
        finally:
            server.kill()


def works(python: str, source: str) -> tuple[bool, str]:
    """The extra is installed by the very command that the refusal gives."""
    paceline = environment(python, source) / "paceline"
    for steps in 1500, 3000:
        common.output_of([paceline, *TRAIN.split(), steps])
    common.output_of([paceline, "report", "run"])
    has_dashboard = serves_its_page(paceline)
    export = [paceline, "export", "run", "--out", "agent.onnx"]
    refusal = subprocess.run(export, capture_output=True, text=True, timeout=120).stderr
    common.output_of(["sh", "-c", refusal.partition("Run: ")[2]])
    common.output_of(export)
    summary = json.loads(Path("run/summary.json").read_text())
    is_whole = Path("agent.onnx").exists() and "Run: " in refusal and summary["steps"] == 3000
    return is_whole and has_dashboard, common.output_of([python, "--version"]).strip()


def lowest(python: str, *arguments: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"] + sum(project["optional-dependencies"].values(), [])  # noqa: RUF017
    pins = [need.replace(">=", "==") for need in needs if ">=" in need]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        pytest = environment(python, f"{ROOT}[dev]", *pins) / "pytest"
        command = [pytest, "-q", "-n2", "--dist=loadgroup", *arguments]
        sys.exit(subprocess.run(command, cwd=ROOT, timeout=common.LONGEST_SECONDS).returncode)


def main(*pythons: str) -> None:
    verdicts = common.Verdicts()
    with tempfile.TemporaryDirectory() as dist:
        common.output_of([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", dist, ROOT])
        sources = {"wheel": next(Path(dist).glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for python in pythons:
            for name, source in sources.items():
                with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                    is_met, version = works(python, source)
                verdicts.add(is_met, f"{version}, from the {name}")
    verdicts.exit()


if __name__ == "__main__":
    lowest(*sys.argv[2:]) if sys.argv[1] == "--lowest" else main(*sys.argv[1:])
