"""Loading an agent from its file or from a run folder. Nothing in the file is ever run."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from paceline import algos
from paceline.agents.agent import Agent, Algorithm
from paceline.core import archive
from paceline.core.archive import Archive
from paceline.core.specs import Spec
from paceline.display import console
from paceline.errors import InputError
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder, StrPath
from paceline.settings import names
from paceline.settings.parts import Part
from paceline.settings.schedule import Schedule
from paceline.settings.wrappers import Wrapper

T = TypeVar("T")


def load(
    path: StrPath, checkpoint: str | int = "last", algo: Any = None, *, policy: str | None = None
) -> Agent:
    """The agent in a file from `Agent.save`, or in a run folder.

    `checkpoint` chooses within a run: "last", "best" or a step, and `policy` among several. `algo`
    supplies the user's own code, such as `PPO(encoder=Mine)`. The saved settings stand.
    """
    state = find(path, checkpoint, lambda text: warnings.warn(text, stacklevel=4))
    return rebuild_with(choose(unpack(state), policy), algo)


def pack(agents: Mapping[str, Archive]) -> Archive:
    """Several saved agents as one checkpoint, by policy."""
    arrays = {f"policies/{n}/{k}": x for n, own in agents.items() for k, x in own.arrays.items()}
    headers = {name: own.header["agent"] for name, own in agents.items()}
    return Archive({"policies": headers}, arrays)


def unpack(state: Archive) -> dict[str, Archive]:
    """The inverse of `pack`. A file from `Agent.save` has the one policy "agent"."""
    if "agent" in state.header:
        return {"agent": state}
    if "policies" not in state.header:
        raise InputError("This file holds no agent. Give a run folder, or a file from agent.save.")
    headers = state.header["policies"].items()
    return {name: Archive({"agent": x}, state.within(f"policies/{name}/")) for name, x in headers}


def choose(
    policies: Mapping[str, T], name: str | None, or_only: bool = False, key: str = "policy"
) -> T:
    """With `or_only`, a single policy will do whatever its name."""
    if name is not None and name in policies:
        return policies[name]
    if len(policies) == 1 and (name is None or or_only):
        return next(iter(policies.values()))
    problem = "several policies" if name is None else f"no policy {name!r}"
    raise InputError(f"This run has {problem}. Choose its {key}: {', '.join(policies)}.")


def load_named(
    path: StrPath, checkpoint: str | int, algo: Any, policies: Iterable[str | None] | None = None
) -> tuple[dict[str, Agent], dict[str, Any]]:
    """Agents by policy, and their run's config. Parts that `algo` lacks are imported by name."""
    saved = unpack(find(path, checkpoint, lambda text: console.warn(f"Warning: {text}")))
    config = RunFolder(path).read_config() if Path(path).expanduser().is_dir() else {}
    agents, own_names = {}, {name: name for name in saved}
    for name in (choose(own_names, wanted) for wanted in policies or saved):
        given = algo.get(name) if isinstance(algo, Mapping) else algo
        entry = config.get("policies", {}).get(name, config)
        agents[name] = rebuild_with(saved[name], given or _named_algorithm(saved[name], entry))
    return agents, config


def _named_algorithm(state: Archive, config: Mapping[str, Any]) -> Algorithm | None:
    """With the user's own code that the saved agent has, if config.yaml names all of it."""
    saved = state.header["agent"]
    named = {key: config.get(key) for key in saved["parts"]}
    algo = saved["algo"] if saved["algo"] in algos.CLASS_NAMES else config.get("algo")
    if not all(x and names.UNSTORED not in x for x in (*named.values(), algo)):
        return None
    kind = algos.find(algo)
    parts = {key: Part.of(name) for key, name in named.items()}
    return kind.model_construct(None, **parts) if kind.name == saved["algo"] else None


def rebuild_with(state: Archive, algo: Any) -> Agent:
    """`algo` supplies code. The saved settings stand, whatever it says."""
    parts = algo.parts() if isinstance(algo, Algorithm) else {}
    agent = rebuild(state, None if algo is None else algos.find(algo), parts)
    for key, given in algo.chosen().items() if isinstance(algo, Algorithm) else ():
        own, name = getattr(agent.algorithm, key), state.header["agent"]["settings"][key]
        if key in parts and not (name and names.may_be_same(given.name, name)):
            warnings.warn(f"The saved agent's {key} was {name}, not {given.name}.", stacklevel=3)
        elif key in algo.live_keys() and _ends(given) != _ends(own):
            message = f"The saved agent keeps its own {key}, {name}. Change that with agent.set."
            warnings.warn(message, stacklevel=3)
        elif key not in algo.live_keys() and given != own:
            raise InputError(f"The saved agent has {key}={own}. Leave it out.")
    return agent


def _ends(value: float | Schedule) -> tuple[float, float]:
    return (value.start, value.end) if isinstance(value, Schedule) else (value, value)


def find(path: StrPath, checkpoint: str | int, warn: Callable[[str], None]) -> Archive:
    if Path(path).expanduser().is_file():
        if checkpoint != "last":
            raise InputError(f"{path} is a single saved agent, so it has no checkpoints to choose.")
        return archive.read(Path(path).expanduser())
    store = Checkpoints(RunFolder.existing(path))
    if checkpoint == "best" and not store.best.exists() and store.steps():
        warn(f"{path} has too few episodes, and no evaluation, to tell the best. Using the last.")
        checkpoint = "last"
    if checkpoint == "last" and (newest := store.newest_undamaged(lambda state: state, warn)):
        return newest
    if checkpoint == "best" and store.best.exists():
        return archive.read(store.best)
    step = str(checkpoint).replace("_", "").replace(",", "")
    if step.isdigit() and int(step) in store.steps():
        return archive.read(store.path(int(step)))
    exists = {"last": bool(store.steps()), "best": store.best.exists()}
    choices = ", ".join(map(str, [*filter(exists.get, exists), *store.steps()]))
    if not choices:
        raise InputError(f"{path} has no checkpoint yet. Wait for one, or resume the run.")
    raise InputError(f"{path} has no checkpoint {checkpoint!r}. Choose from: {choices}.")


def rebuild(state: Archive, kind: type[Algorithm] | None, parts: Mapping[str, Part]) -> Agent:
    """`kind` and `parts` are the user's own code, which a file can name but never supply."""
    saved = state.header["agent"]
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
    algorithm = kind(**{**kind.earlier_values, **saved["settings"], **parts})
    agent = algorithm.create(Spec.from_json(saved["spec"]), saved["seed"])
    agent.restore(state.arrays)
    agent.steps, agent.updates = saved["steps"], saved["updates"]
    agent.planned_steps, agent.steps_elsewhere = saved["planned_steps"], saved["steps_elsewhere"]
    agent.wrappers = tuple(map(Wrapper, saved.get("wrappers", ())))
    agent.trained_on = str(saved.get("trained_on", ""))
    return agent
