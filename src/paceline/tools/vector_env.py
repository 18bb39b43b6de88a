"""The supervised pool as a Gymnasium `VectorEnv`, for a loop or a library of the user's own."""

import contextlib
import functools
import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, utils

from paceline.config.run_settings import RunSettings
from paceline.core import trees
from paceline.core.events import Event
from paceline.core.rows import Status
from paceline.display import console
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.envs.source import EnvSource, Numbered
from paceline.envs.wrappers.remote_control import Answer, Command, RemoteControlWrapper
from paceline.errors import InputError, RunError
from paceline.runs.logger import Logger
from paceline.workers import system
from paceline.workers.faults import Limits, Supervision
from paceline.workers.pool import Pool

_HOLD = Command("hold")


class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Copies of an env in supervised workers. It resets them on the next step, as Gymnasium does.

    An env that hangs, crashes or gives NaN is replaced. Its episode ends as truncated, at its last
    good observation, with the cause in `info["fault"]`.

    Args:
        env: As for `train`.
        envs: How many copies.
        workers: Processes to share them among: by default one for each usable core.
        **limits: `step_timeout`, `startup_timeout`, `warn_after` and `retry_time`, as in `train`.
    """

    def __init__(
        self,
        env: Any,
        envs: int = 1,
        *,
        workers: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        **limits: float,
    ) -> None:
        for key in limits.keys() - vars(Limits()):
            raise InputError(f"VectorEnv takes no {key}. It takes {', '.join(vars(Limits()))}.")
        given: dict[str, Any] = {"envs": envs, "workers": workers, **limits}
        settings, source = RunSettings(**given), EnvSource.of(env, dict(env_kwargs or {}))
        self.num_envs = settings.envs or 1
        self._faults = faults = list[Event]()
        logger = Logger()

        def notify(event: Event) -> None:
            if event.kind == "fault":
                faults.append(event)
            logger.event(event)

        supervision = Supervision(settings.limits, notify, console.out.write, threading.Event())
        processes = system.usable_cores() if settings.workers is None else settings.workers
        relayed = EnvSource(Numbered(functools.partial(RemoteControlWrapper, source)))
        self._pool = Pool(relayed, self.num_envs, processes, secrets.randbits(63), supervision)
        self._finalizer = weakref.finalize(self, _close, self._pool)
        self._obs: list[Any] = [None] * self.num_envs
        self._restarted: dict[int, tuple[str, Any, Answer]] = {}  # Cause, observation, answer.
        self._has_ended = np.zeros(self.num_envs, np.bool_)
        self._awaits_answers = True
        try:
            self._pool.open()
            self._describe()
        except BaseException:
            self._finalizer()
            raise

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """A single seed gives env i `seed + i`. `options["reset_mask"]` chooses the envs."""
        options, count = dict(options or {}), self.num_envs
        chosen = trees.unbatch(options.pop("reset_mask", [True] * count), "reset_mask", count)
        if isinstance(seed, int | np.integer):
            seed = [int(seed) + at for at in range(count)]
        commands = [
            Command("reset", (one, options or None)) if is_chosen else _HOLD
            for one, is_chosen in zip(trees.unbatch(seed, "seed", count), chosen, strict=True)
        ]
        self._restarted = {index: x for index, x in self._restarted.items() if not chosen[index]}
        self._has_ended = self._has_ended & np.logical_not(chosen)
        answers = self._ask(commands)
        for index in [index for index in self._restarted if chosen[index]]:
            answers[index] = self._begin_after_fault(index, with_cause=True)
        return self._observations(), self._infos(answers)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        each = list(utils.iterate(self.action_space, actions))
        if len(each) != self.num_envs:
            raise InputError(f"step got {len(each)} actions. Give one for each of the envs.")
        commands = [
            Command("reset", (None, None)) if has_ended else Command("step", (action,))
            for action, has_ended in zip(each, self._has_ended, strict=True)
        ]
        answers = self._ask([_HOLD if i in self._restarted else x for i, x in enumerate(commands)])
        for index, (cause, _, _) in list(self._restarted.items()):
            if self._has_ended[index]:
                answers[index] = self._begin_after_fault(index, with_cause=False)
            else:
                answers[index] = Answer(truncated=True, info={"fault": cause})
        rewards = np.array([np.asarray(answer.reward).item() for answer in answers], np.float64)
        terminated = np.array([answer.terminated for answer in answers])
        truncated = np.array([answer.truncated for answer in answers])
        self._has_ended = terminated | truncated
        return self._observations(), rewards, terminated, truncated, self._infos(answers)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, or what it returns if it is callable."""
        return self._by_name([Command("call", (name, args, kwargs))] * self.num_envs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """One value for all, or a list with one for each. An env that is replaced forgets it."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(f"set_attr got {len(values)} values. Give one for each of the envs.")
        self._by_name([Command("set", (name, value)) for value in values])

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self._finalizer()

    def __enter__(self) -> "VectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> None:
        spaces = self._by_name([Command("spaces")] * self.num_envs)[0]
        self.single_observation_space, self.single_action_space = spaces
        self.observation_space = utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = utils.batch_space(self.single_action_space, self.num_envs)
        self.metadata = {}
        with contextlib.suppress(InputError):  # Only a subclass of gymnasium.Env is sure of these.
            self.metadata = dict(self.call("metadata")[0])
            self.render_mode = self.call("render_mode")[0]
        self.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP

    def _by_name(self, commands: list[Command]) -> tuple[Any, ...]:
        answers = self._ask(commands)
        for answer in answers:
            if answer.error:
                raise InputError(f"The env's {commands[0].arguments[0]} failed.\n{answer.error}")
        return tuple(answer.result for answer in answers)

    def _ask(self, commands: list[Command]) -> list[Answer]:
        if not self._finalizer.alive:
            raise InputError("This VectorEnv is closed. Make another.")
        try:
            if self._awaits_answers:  # At the start, or after Ctrl-C.
                self._receive()
            unused = np.zeros(self.num_envs, self._pool.description.specs[BEHAVIOUR].action_dtype)
            self._pool.send({BEHAVIOUR: unused}, dict(enumerate(commands)))
            self._awaits_answers = True
            answers, lost = self._receive()
        except (InputError, RunError):
            self._finalizer()
            raise
        if lost and commands[0].verb in ("call", "set", "spaces"):
            raise RunError(f"{self._restarted[lost[0]][0]}. That env has been replaced.")
        return answers

    def _receive(self) -> tuple[list[Answer], list[int]]:
        """Each env's answer, and the envs that were lost to a fault in place of giving one."""
        rows, self._awaits_answers = self._pool.receive()[BEHAVIOUR], False
        spec, messages = self._pool.description.specs[BEHAVIOUR], self._pool.take_answers()
        lost = sorted(set(rows["env"][rows["status"] == Status.LOST].tolist()))
        causes = {event.facts["env"]: event.facts["cause"] for event in self._faults}
        self._faults.clear()
        for row in rows[rows["status"] != Status.LOST]:
            index = int(row["env"])
            if (obs := messages[index].exact_obs) is None:
                obs = spec.observations.assemble(row[name] for name in spec.inputs)
            if index in lost and self._obs[index] is not None:
                cause = causes.get(index) or f"Its worker was replaced. {[*causes.values()][-1]}"
                self._restarted[index] = cause, obs, messages[index]
            elif index not in self._restarted:
                self._obs[index] = obs
        return [Answer() if i in lost else messages[i] for i in range(self.num_envs)], lost

    def _begin_after_fault(self, index: int, with_cause: bool) -> Answer:
        cause, self._obs[index], answer = self._restarted.pop(index)
        return answer._replace(info={**answer.info, "fault": cause}) if with_cause else answer

    def _observations(self) -> Any:
        space = self.single_observation_space
        empty: Any = utils.create_empty_array(space, self.num_envs)
        return utils.concatenate(space, self._obs, empty)

    def _infos(self, answers: list[Answer]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for index, answer in enumerate(answers):
            infos = self._add_info(infos, answer.info or {}, index)
        return infos


def _close(pool: Pool) -> None:
    pool.close()
    console.flush()
