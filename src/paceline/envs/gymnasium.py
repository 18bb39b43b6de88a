"""Gymnasium envs, and old `gym` ones: the case of one agent that acts at every step."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import Simulator, StepWriter, split_actions
from paceline.envs.masks import MaskMethod
from paceline.errors import InputError

BEHAVIOUR = "agent"


class GymEnv(Simulator):
    is_dense = True

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, name, None) is None:
                raise InputError(
                    f"{reprlib.repr(env)} is not a Gymnasium env: it has no {name}. "
                    "Give an env's id, its class, or a function that returns one."
                )
        refuse_vector_env(env)
        spec = Spec.from_spaces(env.observation_space, env.action_space)
        self.wrapped, self.specs = env, {BEHAVIOUR: spec}
        self.observation_space = env.observation_space
        self._action_space, self._masks = spec.actions, MaskMethod.find(env, spec)
        self.episode_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)

    def reset(self, seed: int | None, out: StepWriter) -> None:
        obs, info = self.plain_reset(seed, self.draw_env_params(seed) or None)
        out.add(BEHAVIOUR, 0, Status.FIRST, 0.0, obs, info.get("action_mask"))

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        (action,) = split_actions(self._action_space, actions[BEHAVIOUR])
        obs, reward, terminated, truncated, info = self.plain_step(action)
        status = Status.after(terminated, truncated) if terminated or truncated else Status.MIDDLE
        if info:
            out.record(info)
        out.add(BEHAVIOUR, 0, status, reward, obs, info.get("action_mask"), info=info)
        return status != Status.MIDDLE

    def plain_reset(self, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        """Returns what Gymnasium's `reset` does, whichever API the env follows."""
        result = reset_env(self.wrapped, seed, options)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        obs, info = result if has_info else (result, {})
        return obs, self._masks.added_to(info, obs, Status.FIRST) if self._masks else info

    def plain_step(self, action: Any) -> tuple[Any, ...]:
        """Returns what Gymnasium's `step` does, whichever API the env follows."""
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

    def close(self) -> None:
        if hasattr(self.wrapped, "close"):
            self.wrapped.close()


def refuse_vector_env(env: Any) -> None:
    """For an object that was given, or made, where a single env is wanted."""
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
    if ("paceline", "VectorEnv") in kinds:
        raise InputError("pl.VectorEnv is for your own loop. Give the env inside it, and envs=N.")
    if any(name == "VecEnv" for _, name in kinds):
        raise InputError("This is a vector env. Give a single env, and set envs=N for N copies.")
    if any(name == "VectorEnv" for _, name in kinds):
        spec = getattr(env, "spec", None)
        is_own = getattr(spec, "kwargs", {}).get("vectorization_mode") == "vector_entry_point"
        by_id = f'"vector:{spec.id}"' if spec and is_own and env is env.unwrapped else ""
        raise InputError(
            f"This is a vector env. Give {by_id or 'pl.Vectorized(make) or vector:module:make'}, "
            f"and set envs=N.{'' if by_id else ' make(num_envs) returns the vector env.'}"
        )


def as_gymnasium_space(space: Any) -> Any:
    """Gymnasium's own functions refuse the classes of old `gym`, though they hold the same."""
    from gymnasium import spaces

    if isinstance(space, spaces.Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Dict" in kinds:
        return spaces.Dict([(key, as_gymnasium_space(x)) for key, x in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple(map(as_gymnasium_space, space.spaces))
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    raise InputError(f"Gymnasium has no counterpart of {space!r}. Use gymnasium.spaces for it.")


def reset_env(env: Any, seed: int | None, options: Any) -> Any:
    """An older env is seeded by a method of its own, if at all."""
    try:
        return call_reset(env.reset, seed, options)
    except TypeError as error:
        if seed is None or not rejects_argument(error, "seed"):
            raise
    if callable(getattr(env, "seed", None)):
        env.seed(seed)
    return call_reset(env.reset, None, options)


def call_reset(reset: Callable[..., Any], seed: int | None, options: Any) -> Any:
    """Passes only the arguments that have a value, since older envs take neither."""
    given = {key: x for key, x in {"seed": seed, "options": options}.items() if x is not None}
    try:
        return reset(**given)
    except TypeError as error:
        if options is not None and rejects_argument(error, "options"):
            raise InputError(
                "reset takes no options, which is how env_params reach it. Define it as "
                "reset(self, *, seed=None, options=None)."
            ) from None
        raise


def rejects_argument(error: TypeError, name: str) -> bool:
    """No signature can tell: wrappers and factories pass **kwargs on to code that is not seen."""
    return "keyword argument" in str(error) and repr(name) in str(error)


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
