"""Many copies of a `JaxEnv`, with time limits and resets, as pure functions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paceline.core.rows import Status
from paceline.core.specs import Spec, leaf_name
from paceline.errors import InputError
from paceline.jax_envs.interface import JaxEnv


class Seen(NamedTuple):
    """What a policy is given. Every array starts with [envs]."""

    obs: dict[str, Any]
    mask: Any


class EnvStates(NamedTuple):
    state: Any
    seen: Seen
    steps: Any  # [envs], in the current episode


class Outcome(NamedTuple):
    """Of one step of every env, before any reset."""

    seen: Seen
    reward: Any  # [envs]
    status: Any  # [envs]. LOST where the observation or the reward is not finite.
    info: dict[str, Any]
    """Its single numbers, each [envs]. Nested keys are joined with "/"."""

    def info_at(self, *index: int) -> dict[str, float]:
        return {key: float(values[index]) for key, values in self.info.items()}

    def info_sums(self) -> dict[str, tuple[float, float]]:
        """For `MetricAccumulator.merge`. Like `info_at`, it is for NumPy arrays."""
        known = {key: values[np.isfinite(values)] for key, values in self.info.items()}
        return {key: (float(x.sum(dtype=np.float64)), x.size) for key, x in known.items() if x.size}


class BatchedEnv:
    def __init__(self, env: JaxEnv, count: int) -> None:
        """It traces the env once, so that its mistakes are raised here."""
        for name in "observation_space", "action_space":
            if getattr(env, name, None) is None:
                raise InputError(f"{type(env).__name__} has no {name}. Set a Gymnasium space.")
        self.spec = Spec.from_spaces(env.observation_space, env.action_space)
        self.count, self.episode_limit, self.single = count, env.max_episode_steps, env
        # `step` often widens a type, as when a counter starts as 0 and then has 0.1 added.
        key, actions = jax.eval_shape(jax.random.key, 0), self.blank_actions()
        self._types = jax.eval_shape(self._reset_each, key)
        for _ in range(2):
            self._types = jax.eval_shape(self._step, key, self._types, actions)[0]

    def blank_actions(self) -> Any:
        """A batch to trace with."""
        space = self.spec.actions
        return space.assemble(np.zeros((self.count, *x.shape), x.dtype) for _, x in space.leaves())

    def reset(self, key: jax.Array) -> EnvStates:
        return self._typed(self._reset_each(key))

    def step(self, key: jax.Array, envs: EnvStates, actions: Any) -> tuple[EnvStates, Outcome]:
        """`actions` is a batch in the env's own space. An env that ends is reset."""
        envs, outcome = self._step(key, envs, actions)
        return self._typed(envs), outcome

    def _step(self, key: jax.Array, envs: EnvStates, actions: Any) -> tuple[EnvStates, Outcome]:
        step_key, reset_key = jax.random.split(key)
        keys = jax.random.split(step_key, self.count)
        state, seen, reward, status, info = jax.vmap(self._step_one)(keys, envs.state, actions)
        stepped = EnvStates(state, seen, envs.steps + 1)
        if self.episode_limit is not None:
            is_cut = (status == Status.MIDDLE) & (stepped.steps >= self.episode_limit)
            status = jnp.where(is_cut, Status.TRUNCATED, status)
        has_ended = status != Status.MIDDLE

        def restarted(envs: EnvStates) -> EnvStates:
            fresh = self._reset_each(reset_key)
            if _shapes(fresh.state) != _shapes(envs.state):
                raise InputError("reset and step return states of different shapes. Match them.")
            chosen = jax.tree.map(lambda *x: jax.vmap(jnp.where)(has_ended, *x), fresh, envs)
            return EnvStates(*chosen)

        # A reset can cost as much as a step, and most rounds of a few envs need none.
        stepped = _as_types(stepped, jax.eval_shape(restarted, stepped))
        after = jax.lax.cond(has_ended.any(), restarted, lambda envs: envs, stepped)
        return after, Outcome(seen, reward, status.astype(jnp.uint8), info)

    def _reset_each(self, key: jax.Array) -> EnvStates:
        def reset_one(key: jax.Array) -> tuple[Any, Seen]:
            state, obs = _unpacked(self.single.reset(key), "reset", "state, observation")
            return state, self._seen(obs)

        state, seen = jax.vmap(reset_one)(jax.random.split(key, self.count))
        return EnvStates(state, seen, jnp.zeros(self.count, jnp.int32))

    def _step_one(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, ...]:
        wanted = "state, observation, reward, terminated, truncated, info"
        state, obs, *numbers, info = _unpacked(self.single.step(key, state, action), "step", wanted)
        names = "reward", "terminated", "truncated"
        reward, terminated, truncated = map(_shaped, names, numbers, [()] * 3)
        seen, reward = self._seen(obs), reward.astype(jnp.float32)
        is_finite = jnp.array([jnp.isfinite(x).all() for x in (reward, *seen.obs.values())]).all()
        causes = [~is_finite, terminated.astype(bool), truncated.astype(bool)]
        statuses = [Status.LOST, Status.TERMINATED, Status.TRUNCATED]
        status = jnp.select(causes, statuses, Status.MIDDLE)
        return state, seen, reward, status, dict(_numbers(info))

    def _seen(self, obs: Any) -> Seen:
        spec, choices = self.spec, sum(self.spec.branches)
        try:
            arrays = spec.observations.arrays(obs)
        except (LookupError, TypeError):
            raise InputError(f"An observation is not like {spec.observations}. Match it.") from None
        by_name = {}
        for (path, leaf), array in zip(spec.observations.leaves(), arrays, strict=True):
            name = leaf_name(path)
            array, stored = _shaped(name, array, leaf.shape), spec.row_dtype[name].base
            if stored != np.float32 and jnp.issubdtype(array.dtype, jnp.floating):
                raise InputError(f"{name} is {array.dtype}, and {leaf} is declared. Match them.")
            by_name[name] = array.astype(stored)
        if choices and isinstance(obs, Mapping) and "action_mask" in obs:
            return Seen(by_name, _shaped("action_mask", obs["action_mask"], (choices,)) != 0)
        return Seen(by_name, jnp.ones(choices, bool))

    def _typed(self, envs: EnvStates) -> EnvStates:
        return _as_types(envs, self._types)


def _as_types(envs: EnvStates, like: EnvStates) -> EnvStates:
    def cast(x: Any, kind: Any) -> Any:
        return x if _is_key(kind) else jax.lax.convert_element_type(x, kind.dtype)

    return EnvStates(*jax.tree.map(cast, envs, like))


def _shapes(tree: Any) -> tuple[Any, list[Any]]:
    return jax.tree.structure(tree), [jnp.shape(x) for x in jax.tree.leaves(tree)]


def _unpacked(result: Any, method: str, wanted: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != wanted.count(",") + 1:
        raise InputError(f"{method} should return ({wanted}).")
    return tuple(result)


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = jnp.asarray(value)
    if array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise InputError(f"{name} has shape {array.shape}, and {shape} is needed. Match them.")
    return array.reshape(shape)


def _numbers(info: Any, prefix: str = "") -> Iterator[tuple[str, jax.Array]]:
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, jax.Array | np.number | int | float):
            value = jnp.asarray(value)
            if value.size == 1 and not _is_key(value):
                yield f"{prefix}{key}", value.astype(jnp.float32).reshape(())


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
