"""For `VectorEnv`: a Gymnasium env that runs one command from the trainer in each round.

Observations still travel as rows, so they are checked and shared like any others. Messages
carry what rows cannot: exact actions and rewards, whole infos, and method calls by name.
"""

import functools
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paceline.core.rows import Status
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.envs import global_random
from paceline.envs.gymnasium import BEHAVIOUR, GymEnv, as_gymnasium_space
from paceline.envs.interface import SimulatorWrapper, StepWriter
from paceline.envs.source import EnvSource
from paceline.errors import InputError

_UNUSED_ACTION = Space("Box", (1,), "float32", (0.0,), (0.0,))


class Command(NamedTuple):
    verb: str
    """One of "step", "reset", "call", "set", "spaces", and "hold", which does nothing."""
    arguments: tuple[Any, ...] = ()


class Answer(NamedTuple):
    exact_obs: Any = None
    """Only where a row would round the observation, or leave out a key."""
    reward: Any = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Any = None
    result: Any = None
    error: str = ""
    """From a call by name, which is the caller's mistake rather than a fault of the env."""


class RemoteControlWrapper(SimulatorWrapper):
    def __init__(self, source: EnvSource, number: int) -> None:
        # The caller's seed comes only with `reset`, too late for what the constructor draws.
        global_random.reseed(number, "constructor")
        env = source.open()
        if not isinstance(env, GymEnv):
            raise InputError(f"{source.name} is not a Gymnasium env, so it cannot be vectorised.")
        super().__init__(env)
        spec = Spec(env.specs[BEHAVIOUR].observations, _UNUSED_ACTION)
        self._env, self.specs = env, {BEHAVIOUR: spec}
        self._rows_round = bool(spec.observations.unread) or any(
            leaf.kind == "Sequence"
            or (leaf.kind == "Box" and not np.can_cast(leaf.dtype, spec.row_dtype[name].base))
            for name, leaf in spec.inputs.items()
        )
        self._command, self._obs = Command("hold"), None

    def receive_from_trainer(self, message: Command) -> None:
        self._command = message

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._obs, info = self._env.plain_reset(seed, None)
        self._answer(out, Status.FIRST, Answer(info=info))

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        verb, arguments = self._command
        if verb == "step":
            self._obs, reward, terminated, truncated, info = self._env.plain_step(*arguments)
            answer = Answer(None, reward, bool(terminated), bool(truncated), info)
        elif verb == "reset":
            seed, options = arguments
            if seed is not None:
                global_random.reseed(seed, "reset")
            self._obs, info = self._env.plain_reset(seed, options)
            answer = Answer(info=info)
        elif verb == "spaces":
            spaces = self._env.wrapped.observation_space, self._env.wrapped.action_space
            answer = Answer(result=tuple(map(as_gymnasium_space, spaces)))
        else:
            answer = Answer() if verb == "hold" else self._by_name(verb, *arguments)
        self._answer(out, Status.MIDDLE, answer)
        return False

    def _answer(self, out: StepWriter, status: int, answer: Answer) -> None:
        out.add(BEHAVIOUR, 0, status, answer.reward, self._obs)
        out.send_to_trainer(answer._replace(exact_obs=self._obs if self._rows_round else None))

    def _by_name(self, verb: str, name: str, *arguments: Any) -> Answer:
        env = self._env.wrapped
        try:
            if verb == "set":
                getattr(env, "set_wrapper_attr", env.__setattr__)(name, *arguments)
                return Answer()
            found = getattr(env, "get_wrapper_attr", functools.partial(getattr, env))(name)
            return Answer(result=found(*arguments[0], **arguments[1]) if callable(found) else found)
        except Exception as error:
            return Answer(error="".join(traceback.format_exception(error)).rstrip())
