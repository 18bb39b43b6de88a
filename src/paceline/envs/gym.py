"""Gymnasium envs, and old `gym` ones: the case of one agent that decides at every step."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from paceline.data.rows import Status
from paceline.data.specs import Spec
from paceline.envs.base import Outbox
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
        self.episode_limit: int | None = getattr(
            getattr(env, "spec", None), "max_episode_steps", None
        )

    def reset(self, seed: int | None, out: Outbox) -> None:
        result = self.wrapped.reset() if seed is None else self._seeded_reset(seed)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        obs, mask = (result[0], result[1].get("action_mask")) if has_info else (result, None)
        out.add(BEHAVIOUR, 0, Status.FIRST, 0.0, obs, mask)

    def step(self, actions: Mapping[str, Sequence[Any]], out: Outbox) -> bool:
        result = self.wrapped.step(actions[BEHAVIOUR][0])
        if type(result) is not tuple or len(result) != 5:
            result = _from_old_api(result)
        obs, reward, terminated, truncated, info = result
        status = (
            Status.TERMINATED if terminated else Status.TRUNCATED if truncated else Status.MIDDLE
        )
        if reward is None:  # NumPy would make it NaN.
            raise InputError("The reward is None. Return a number.")
        mask = None
        if info and isinstance(info, Mapping):
            mask = info.get("action_mask")
            out.record(info)
        out.add(BEHAVIOUR, 0, status, reward, obs, mask)
        return status != Status.MIDDLE

    def close(self) -> None:
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()

    def _seeded_reset(self, seed: int) -> Any:
        try:
            return self.wrapped.reset(seed=seed)
        except TypeError as error:
            if "'seed'" not in str(error):
                raise
        if hasattr(self.wrapped, "seed"):
            self.wrapped.seed(seed)
        return self.wrapped.reset()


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
