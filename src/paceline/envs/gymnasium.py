"""Gymnasium envs, and old `gym` ones: the case of one agent that decides at every step."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import StepWriter
from paceline.envs.masks import MaskMethod
from paceline.envs.options import Options, call_reset
from paceline.errors import InputError

BEHAVIOUR = "agent"


class GymEnv:
    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, name, None) is None:
                raise InputError(
                    f"{reprlib.repr(env)} is not a Gymnasium env: it has no {name}. "
                    "Give an env's id, its class, or a function that returns one."
                )
        if _is_vector(env):
            raise InputError(
                "This is a vector env. Give a single env, and set envs=N to run N copies of it."
            )
        self.wrapped = env
        self.specs = {BEHAVIOUR: Spec.from_spaces(env.observation_space, env.action_space)}
        self.teams: dict[str, tuple[int, ...]] = {BEHAVIOUR: (0,)}
        self._options, self._masks = Options(), MaskMethod.find(env, self.specs[BEHAVIOUR])
        self.episode_limit: int | None = getattr(
            getattr(env, "spec", None), "max_episode_steps", None
        )

    def reset(self, seed: int | None, out: StepWriter) -> None:
        obs, info = self.plain_reset(seed, self._options.draw(seed))
        out.add(BEHAVIOUR, 0, Status.FIRST, 0.0, obs, info.get("action_mask"))

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        obs, reward, terminated, truncated, info = self.plain_step(actions[BEHAVIOUR][0])
        status = Status.after(terminated, truncated)
        if info:
            out.record(info)
        out.add(BEHAVIOUR, 0, status, reward, obs, info.get("action_mask"))
        return status != Status.MIDDLE

    def plain_reset(self, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        """As Gymnasium has it, whichever API the env follows. So is `plain_step`."""
        result = self._reset(seed, options)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        obs, info = result if has_info else (result, {})
        return obs, self._masks.added_to(info, obs, Status.FIRST) if self._masks else info

    def plain_step(self, action: Any) -> tuple[Any, ...]:
        result: tuple[Any, ...] = self.wrapped.step(action)
        if type(result) is not tuple or len(result) != 5:
            result = _from_old_api(result)
        if result[1] is None:  # NumPy would make it NaN.
            raise InputError("The reward is None. Return a number.")
        if type(result[4]) is not dict and not isinstance(result[4], Mapping):
            result = (*result[:4], {})
        if self._masks is None:
            return result
        return *result[:4], self._masks.added_to(result[4], result[0], Status.after(*result[2:4]))

    def receive(self, letter: Any) -> None:
        self._options.samplers = letter

    def close(self) -> None:
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()

    def _reset(self, seed: int | None, options: Any) -> Any:
        try:
            return call_reset(self.wrapped.reset, seed, options)
        except TypeError as error:
            if seed is None or "'seed'" not in str(error):
                raise
        if hasattr(self.wrapped, "seed"):
            self.wrapped.seed(seed)
        return call_reset(self.wrapped.reset, None, options)


def _is_vector(env: Any) -> bool:
    return any(cls.__name__ in ("VectorEnv", "VecEnv") for cls in type(env).__mro__)


def _from_old_api(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise InputError(
            f"step returned {reprlib.repr(result)}. "
            "Return (observation, reward, terminated, truncated, info)."
        )
    if len(result) == 5:
        return tuple(result)
    obs, reward, done, info = result
    truncated = done and isinstance(info, Mapping) and info.get("TimeLimit.truncated", False)
    return obs, reward, done and not truncated, truncated, info
