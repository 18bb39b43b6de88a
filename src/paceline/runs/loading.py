"""From a saved file or a run folder back to an agent. Nothing in the file is ever run."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline import algos
from paceline.data import archive
from paceline.data.agent import Agent
from paceline.data.algorithm import Algorithm
from paceline.data.archive import Archive
from paceline.data.specs import Spec
from paceline.errors import InputError
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder, StrPath
from paceline.settings.parts import Part
from paceline.settings.schedule import Schedule


def load(path: StrPath, checkpoint: str | int = "last", algo: Any = None) -> Agent:
    """The agent in a file from `Agent.save`, or in a run folder.

    `checkpoint` chooses within a run: "last", "best" or a step. `algo` supplies the user's own
    code, such as `PPO(encoder=Mine)`. Numbers that it gives for live settings are applied.
    """
    state = find(path, checkpoint, lambda text: warnings.warn(text, stacklevel=4))
    return rebuild_with(state, algo)


def rebuild_with(state: Archive, algo: Any) -> Agent:
    parts = algo.parts() if isinstance(algo, Algorithm) else {}
    agent = rebuild(state, None if algo is None else algos.find(algo), parts)
    for key, value in algo.chosen().items() if isinstance(algo, Algorithm) else ():
        if key not in (*algo.live_keys(), *parts) and value != getattr(agent.algorithm, key):
            raise InputError(
                f"The saved agent has {key}={getattr(agent.algorithm, key)}. Leave it out."
            )
        if key in algo.live_keys() and not isinstance(value, Schedule):
            agent.set(**{key: value})
    return agent


def find(path: StrPath, checkpoint: str | int, warn: Callable[[str], None]) -> Archive:
    if Path(path).expanduser().is_file():
        if checkpoint != "last":
            raise InputError(f"{path} is a single saved agent, so it has no checkpoints to choose.")
        return archive.read(Path(path).expanduser())
    store = Checkpoints(RunFolder.existing(path).checkpoints)
    if checkpoint == "best" and not store.best.exists() and store.steps():
        warn(f"{path} has too few episodes, and no evaluation, to tell the best. Using the last.")
        checkpoint = "last"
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


def rebuild(state: Archive, kind: type[Algorithm] | None, parts: Mapping[str, Part]) -> Agent:
    """`kind` and `parts` are the user's own code, which a file can name but never supply."""
    saved = _saved_agent(state)
    if kind is None and saved["algo"] not in algos.CLASS_NAMES:
        raise InputError(
            f"This agent's algorithm, {saved['algo']!r}, is not built in. Load it with "
            f"algo={saved['algo']}()."
        )
    kind = kind or algos.find(saved["algo"])
    if kind.name != saved["algo"]:
        raise InputError(f"This is a {saved['algo']} agent, not a {kind.name} one. Leave out algo.")
    for key in saved["parts"]:
        if key not in parts:
            raise InputError(
                f"This agent's {key} is your own code, {saved['settings'][key]}, which is not in "
                f"the file. Load it with algo={kind.__name__}({key}=...)."
            )
    algorithm = kind(**saved["settings"] | dict(parts))
    agent = algorithm.create(Spec.from_json(saved["spec"]), saved["seed"])
    agent.restore(state.arrays)
    agent.steps, agent.updates = saved["steps"], saved["updates"]
    agent.planned_steps = saved["planned_steps"]
    return agent


def initialize(agent: Agent, state: Archive) -> None:
    """Give a new agent a saved one's weights, if they would mean the same to it."""
    saved, (header, _) = _saved_agent(state), agent.to_archive()
    keys = [key for key in agent.algorithm.structural_keys if key in saved["settings"]]

    def identity(of: dict[str, Any]) -> dict[str, Any]:
        shape = {key: of["settings"].get(key) for key in keys}
        return {"algo": of["algo"], "env": Spec.from_json(of["spec"]), **shape}

    theirs = identity(saved)
    for key, own in identity(header["agent"]).items():
        if theirs[key] != own:
            raise InputError(
                f"--initialize-from does not fit: that agent's {key} is {theirs[key]}, and this "
                f"run's is {own}. Use the same."
            )
    agent.restore(state.arrays)


def _saved_agent(state: Archive) -> dict[str, Any]:
    if "agent" not in state.header:
        raise InputError("This file holds no agent. Give a run folder, or a file from agent.save.")
    return dict(state.header["agent"])
