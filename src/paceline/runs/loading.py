"""From a saved file or a run folder back to an agent. Nothing in the file is ever run."""

import warnings
from collections.abc import Callable
from pathlib import Path

from paceline import algos
from paceline.data import archive
from paceline.data.agent import Agent, Algorithm
from paceline.data.archive import Archive
from paceline.data.specs import Spec
from paceline.errors import InputError
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder, StrPath


def load(path: StrPath, checkpoint: str | int = "last", algo: Algorithm | None = None) -> Agent:
    """The agent in a file from `Agent.save`, or in a run folder.

    `checkpoint` chooses within a run: "last", "best" or a step. `algo` is needed only for an
    algorithm that is not built in.
    """
    return rebuild(find(path, checkpoint, lambda text: warnings.warn(text, stacklevel=4)), algo)


def find(path: StrPath, checkpoint: str | int, warn: Callable[[str], None]) -> Archive:
    if Path(path).expanduser().is_file():
        if checkpoint != "last":
            raise InputError(f"{path} is a single saved agent, so it has no checkpoints to choose.")
        return archive.read(Path(path).expanduser())
    store = Checkpoints(RunFolder.existing(path).checkpoints)
    if checkpoint == "last" and (newest := store.newest_sound(lambda state: state, warn)):
        return newest
    if checkpoint == "best" and store.best.exists():
        return archive.read(store.best)
    step = str(checkpoint).replace("_", "").replace(",", "")
    if step.isdigit() and int(step) in store.steps():
        return archive.read(store.path(int(step)))
    choices = ["last"] * bool(store.steps()) + ["best"] * store.best.exists() + store.steps()
    if not choices:
        raise InputError(f"{path} has no checkpoint yet. Wait for one, or resume the run.")
    raise InputError(
        f"{path} has no checkpoint {checkpoint!r}. Choose from: {', '.join(map(str, choices))}."
    )


def rebuild(state: Archive, algo: Algorithm | None = None) -> Agent:
    saved = state.header.get("agent")
    if saved is None:
        raise InputError("This file holds no agent. Give a run folder, or a file from agent.save.")
    if algo is None and saved["algo"] not in algos.CLASS_NAMES:
        raise InputError(
            f"This agent's algorithm, {saved['algo']!r}, is not built in. Load it with algo=..."
        )
    if algo is not None and algo.name != saved["algo"]:
        raise InputError(f"This is a {saved['algo']} agent, not a {algo.name} one. Leave out algo.")
    kind = algos.find(saved["algo"]) if algo is None else type(algo)
    agent = kind(**saved["settings"]).create(Spec.from_json(saved["spec"]), saved["seed"])
    agent.restore(state.arrays)
    agent.steps, agent.updates = saved["steps"], saved["updates"]
    return agent
