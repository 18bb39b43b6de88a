"""`evaluate`: how well a trained agent plays."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.actors.evaluator import Evaluation, EvaluationRequest, Evaluator
from paceline.agents.agent import Agent, Algorithm
from paceline.config import evaluation, policies
from paceline.config.run_config import mapping_rules_in
from paceline.config.run_settings import RunSettings
from paceline.core.rows import Segment
from paceline.core.specs import Spec
from paceline.display import console
from paceline.envs.source import EnvSource
from paceline.envs.wrappers.video import with_frames
from paceline.errors import InputError
from paceline.runs import loading
from paceline.runs.folder import StrPath
from paceline.settings import names
from paceline.settings.wrappers import Wrapper
from paceline.tools.task import SupervisedTask
from paceline.training.trainer import Result
from paceline.workers.faults import Limits


def evaluate(
    run: StrPath | Agent | Mapping[str, Agent] | Result,
    env: Any = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: str | int = "last",
    sample: bool = False,
    max_steps: int | None = None,
    video: StrPath | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_params: Mapping[str, Any] | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    algo: Any = None,
    wrappers: Any = None,
) -> Evaluation:
    """Play whole episodes, under the same supervision as training. The agent does not change.

    Args:
        run: A run folder, an agent or its file, agents by policy, or what `train` returned.
        env: As for `train`. By default, the run's `eval_env`, or else its own.
        seed: Episode i starts from `reset(seed=seed + i)`.
        checkpoint: "last", "best" or a step.
        sample: Draw actions as in training, rather than taking the likeliest.
        max_steps: Where an episode is capped: by default the env's own limit, or else 10,000.
        video: A .gif, .mp4 or .webm file to record the episodes in.
        env_params: In place of the run's own, whose last lessons apply otherwise.
        workers: 0 runs the env in this process.
        algo: As for `load`. Without it, the parts that config.yaml names are imported.
        wrappers: In place of those that the agent was trained with.
    """
    request = EvaluationRequest(episodes=episodes, seed=seed, max_steps=max_steps, sample=sample)
    setup = EvaluationSetup(run, env, checkpoint, algo, env_kwargs, wrappers)
    if video is None:
        return setup.play(request, env_params, workers, step_timeout)
    from paceline.runs.video import writing

    setup.render_frames()
    with writing(video) as writer:
        return setup.play(request, env_params, workers, step_timeout, on_message=writer.add)


class EvaluationSetup:
    """A run's agents and the env that they are to play, from `evaluate`'s arguments."""

    def __init__(
        self,
        run: Any,
        env: Any,
        checkpoint: str | int,
        algo: Any,
        env_kwargs: Mapping[str, Any] | None,
        wrappers: Any,
        prefers_eval_env: bool = True,
    ) -> None:
        self.agents, config = _agents(run, checkpoint, algo)
        env_kwargs = dict(env_kwargs or {})
        if env is None and isinstance(run, Result):
            own = run._config.eval_source if prefers_eval_env else run._config.source
            env, env_kwargs = own.target if own.name else None, {**own.kwargs, **env_kwargs}
            config |= {"env": own.name, "env_kwargs": {}}
        elif env is None and config and prefers_eval_env:
            config |= evaluation.stored_env(config)
        if env is None and not config.get("env"):
            env = _env_of(next(iter(self.agents.values())))
        if not config and len(self.agents) > 1:
            config = {"policies": policies.read_entries(dict.fromkeys(self.agents))}
        source = _source(env, env_kwargs, config)
        source = source.with_wrappers(_wrappers(wrappers, run, next(iter(self.agents.values()))))
        self._source = replace(source, mapping_rules=mapping_rules_in(config))
        self._config = config

    def render_frames(self) -> None:
        """Have the env send a `Frame` at each step."""
        self._source = with_frames(self._source)

    def play(
        self,
        request: EvaluationRequest,
        env_params: Mapping[str, Any] | None,
        workers: int | None,
        step_timeout: float | None,
        keep: Callable[[str, Spec, Segment], None] | None = None,
        on_message: Callable[[Any], None] = lambda message: None,
    ) -> Evaluation:
        config, agents = self._config, self.agents
        keys = "workers", "stall_timeout", "env_params", *vars(Limits())
        given = {key: config[key] for key in keys if key in config}
        own = {"workers": workers, "step_timeout": step_timeout}
        given |= {key: value for key, value in own.items() if value is not None}
        given["env_params"] = given.get("env_params", {}) | dict(env_params or {})
        task = SupervisedTask(settings := RunSettings(**given))
        evaluator = Evaluator(self._source, settings, task.thread, task.supervision)
        cap = request.max_steps or config.get("eval_max_steps")
        request = request.model_copy(update={"max_steps": cap})
        frozen = [name for name, entry in config.get("policies", {}).items() if entry.get("frozen")]

        def work() -> Evaluation:
            acting = {name: agent.policy() for name, agent in agents.items()}
            return evaluator.play(agents, acting, frozen, request, keep, on_message)

        return task.run(work, close=evaluator.close)


def _agents(run: Any, checkpoint: str | int, algo: Any) -> tuple[dict[str, Agent], dict[str, Any]]:
    """By policy, with the config of their run if they have one."""
    if isinstance(run, Result) and (checkpoint == "last" or run.out is None):
        return _agents(run.agents, checkpoint, None)[0], run._config.to_config()
    if isinstance(run, Result):
        algo = {name: _own_code(agent.algorithm) for name, agent in run.agents.items()}
        run = run.out
    if isinstance(run, Agent | Mapping):
        if checkpoint != "last":
            raise InputError("An agent has no checkpoints to choose from. Give its run folder.")
        return dict(run) if isinstance(run, Mapping) else {"agent": run}, {}
    return loading.load_named(run, checkpoint, algo)


def _env_of(agent: Agent) -> str:
    """An agent's file never chooses code to run, so only a plain id is taken from it."""
    if re.fullmatch(r"[\w/-]+-v\d+", agent.trained_on):
        return agent.trained_on
    problem = "This agent does not know its env."
    if agent.trained_on:
        problem = (
            f"This agent was trained on {agent.trained_on}, which it will not start by itself."
        )
    raise InputError(f"{problem} Name one with --env, or env= in Python.")


def _wrappers(given: Any, run: Any, agent: Agent) -> tuple[Wrapper, ...]:
    if given is not None:
        return RunSettings(wrappers=given).wrappers
    if isinstance(run, Result):
        return run._config.settings.wrappers
    is_file = isinstance(run, str | os.PathLike) and Path(run).expanduser().is_file()
    for wrapper in (x for x in agent.wrappers if is_file and not x.is_built_in):
        raise InputError(
            f"This agent was trained with the wrapper {wrapper.name}, and an agent's file never "
            "chooses code to run. Give its wrappers with --wrapper, or wrappers= in Python."
        )
    return agent.wrappers


def _own_code(algorithm: Algorithm) -> Algorithm:
    return type(algorithm).model_construct(None, **algorithm.parts())


def _source(env: Any, kwargs: dict[str, Any], config: Mapping[str, Any]) -> EnvSource:
    """The run's env arguments still apply when its env is only being named again."""
    stored = EnvSource.stored_kwargs(config)
    if env is None or (stored and names.are_same(EnvSource.of(env, {}).name, config["env"])):
        return EnvSource.of(config["env"] if env is None else env, stored | kwargs)
    kind = EnvSource.kind_of(env)
    carried = {key: stored.pop(key) for key in kind.earlier_kwargs if key in stored}
    if stored and not kwargs:
        warning = f"This is another env, so the run's own {stored} is not passed to it."
        console.warn(f"Warning: {warning}")
    return EnvSource.of(env, carried | kwargs)
