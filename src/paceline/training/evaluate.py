"""`evaluate`: how well a trained agent plays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline import algos
from paceline.data.agent import Agent
from paceline.data.algorithm import Algorithm
from paceline.data.archive import Archive
from paceline.envs.source import Source
from paceline.errors import InputError
from paceline.runs import console, loading
from paceline.runs.folder import RunFolder, StrPath
from paceline.settings import names
from paceline.settings.base import Settings
from paceline.settings.parts import Part
from paceline.settings.values import Count, Whole
from paceline.training.config import RunSettings
from paceline.training.errand import Errand
from paceline.training.evaluation import Evaluation, Evaluator
from paceline.training.trainer import Result
from paceline.workers.faults import Limits


class Request(Settings):
    episodes: Count
    seed: Whole
    max_steps: Count | None


def evaluate(
    run: StrPath | Agent | Result,
    env: Any = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: str | int = "last",
    sample: bool = False,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    algo: Any = None,
) -> Evaluation:
    """Play whole episodes, under the same supervision as training. The agent does not change.

    Args:
        run: A run folder, a saved agent's file, an agent, or what `train` returned.
        env: As for `train`. A run folder knows its own.
        seed: Episode i starts from `reset(seed=seed + i)`.
        checkpoint: "last", "best" or a step.
        sample: Draw actions as in training, rather than taking the likeliest.
        max_steps: Where an episode is capped: by default the env's own limit, or else 10,000.
        workers: 0 runs the env in this process.
        algo: As for `load`. Without it, the parts that config.yaml names are imported.
    """
    request = Request(episodes=episodes, seed=seed, max_steps=max_steps)
    if isinstance(run, Result):
        if env is None:
            env, env_kwargs = run._source.target, {**run._source.kwargs, **(env_kwargs or {})}
        own = run.agent.algorithm
        algo = algo or (type(own)(**own.parts()) if own.is_built_in() else own)
        run = run.agent if run.out is None else run.out
    if isinstance(run, Agent):
        if checkpoint != "last":
            raise InputError("An agent has no checkpoints to choose from. Give its run folder.")
        agent, config = run, {}
    else:
        state = loading.find(run, checkpoint, lambda text: console.warn(f"Warning: {text}"))
        config = RunFolder(run).read_config() if Path(run).expanduser().is_dir() else {}
        agent = loading.rebuild_with(state, algo or _named_algorithm(state, config))
    if env is None and not config.get("env"):
        raise InputError(
            "This agent does not know its env. Name one with --env, or env= in Python."
        )
    source = _source(env, dict(env_kwargs or {}), config)

    inherited = {k: config[k] for k in ("workers", "stall_timeout", *vars(Limits())) if k in config}
    given: dict[str, Any] = {"workers": workers, "step_timeout": step_timeout}
    settings = RunSettings(**inherited | {k: v for k, v in given.items() if v is not None})
    cap = request.max_steps or config.get("eval_max_steps")
    errand = Errand(settings)
    evaluator = Evaluator(source, errand.thread, settings.workers == 0, errand.supervision)
    return errand.run(
        lambda: evaluator.play(
            agent, agent.policy(), request.episodes, request.seed, not sample, cap
        ),
        close=evaluator.close,
    )


def _named_algorithm(state: Archive, config: Mapping[str, Any]) -> Algorithm | None:
    """With the user's own code, if config.yaml has a name for all of it."""
    parts = {key: config.get(key) for key in state.header.get("agent", {}).get("parts", ())}
    if not config or any(not name or Part.of(name).is_lost for name in parts.values()):
        return None
    if names.UNSTORED in config["algo"]:
        return None
    return algos.find(config["algo"])(**state.header["agent"]["settings"] | parts)


def _source(env: Any, kwargs: dict[str, Any], config: Mapping[str, Any]) -> Source:
    """The run's env arguments still apply when its env is only being named again."""
    stored = config.get("env_kwargs") or {}
    if env is None or (stored and names.are_same(Source.of(env, {}).name, config["env"])):
        return Source.of(config["env"] if env is None else env, stored | kwargs)
    if stored and not kwargs:
        console.warn(
            f"Warning: This is another env, so the run's own {stored} is not passed to it."
        )
    return Source.of(env, kwargs)
