"""A Gymnasium vector env as a `Simulator`, in any of the three autoreset modes.

In every mode an episode's last row has its true final observation, and the next episode begins
with a FIRST row. So no step spans two episodes.
"""

import functools
import reprlib
import sys
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, utils

from paceline.core import trees
from paceline.core.codecs import ObservationCodec
from paceline.core.metrics import MAX_KEYS
from paceline.core.rows import Array, Status
from paceline.core.specs import Spec
from paceline.envs.gymnasium import BEHAVIOUR
from paceline.envs.interface import Simulator, StepWriter
from paceline.errors import InputError

_DECLARE = 'Set metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
_NOT_METRICS = "final_obs", "final_info", "action_mask", "env_id", "players"


class VectorSimulator(Simulator):
    resets_itself = True

    def __init__(self, env: Any, count: int) -> None:
        if not hasattr(env, "single_observation_space"):
            raise InputError(
                f"{reprlib.repr(env)} is not a Gymnasium vector env: it has no "
                "single_observation_space. Return one, or name a single env and set envs=N."
            )
        if env.num_envs != count:
            raise InputError(
                f"The vector env was made with num_envs={count}, and has {env.num_envs} envs. "
                "Pass num_envs on to it."
            )
        self._spec = Spec.from_spaces(env.single_observation_space, env.single_action_space)
        if any(leaf.kind == "Sequence" for leaf in self._spec.inputs.values()):
            raise InputError("A vector env cannot batch a Sequence space. Use a single env.")
        self.wrapped, self.specs, self._all = env, {BEHAVIOUR: self._spec}, np.arange(count)
        self.observation_space, self.metadata = env.single_observation_space, env.metadata
        self.episode_limit = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self._codec, self._mask_method = ObservationCodec(self._spec), _find_mask_method(env)
        self._declared_mode = _autoreset_mode(env)
        self._mode = self._declared_mode or AutoresetMode.NEXT_STEP
        self.is_dense = self._mode != AutoresetMode.NEXT_STEP
        self._actions: list[Array] = []  # The latest, with one array for each leaf of the space.

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._is_playing = np.ones(len(self._all), np.bool_)
        obs, info = self._reset(seed=seed)
        out.add_batch(BEHAVIOUR, self._all, Status.FIRST, 0.0, obs, self._masks(obs, info))

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        obs, reward, terminated, truncated, info = self._step(actions.get(BEHAVIOUR))
        status = np.where(truncated, Status.TRUNCATED, Status.MIDDLE)
        status[terminated] = Status.TERMINATED
        has_ended, has_stepped = terminated | truncated, self._is_playing
        if isinstance(last := info.get("final_info", info), Mapping) and last:
            for env in has_ended.nonzero()[0].tolist():
                out.add_final_info(BEHAVIOUR, env, _info_of(last, env, len(self._all)))
        if self._mode == AutoresetMode.NEXT_STEP:
            if self._declared_mode is None:
                self._require_next_step_mode(info, reward, has_ended)
            # An env that ended in the last step spent this one on its reset.
            status[~has_stepped], reward[~has_stepped] = Status.FIRST, 0
            self._is_playing = status <= Status.MIDDLE
        elif self._mode == AutoresetMode.SAME_STEP and has_ended.any():
            self._add_final_rows(out, has_ended, status, reward, info)
            status[has_ended], reward[has_ended] = Status.FIRST, 0
            if "final_info" in info:  # Then `info` is of the reset, for those envs.
                _record(out, info["final_info"], has_ended)
                has_stepped = ~has_ended
        out.add_batch(BEHAVIOUR, self._all, status, reward, obs, self._masks(obs, info))
        _record(out, info, has_stepped)
        if self._mode == AutoresetMode.DISABLED and has_ended.any():
            obs, info = self._reset(options={"reset_mask": has_ended})
            ended, masks = has_ended.nonzero()[0], self._masks(obs, info)
            masks = None if masks is None else masks[ended]
            out.add_batch(BEHAVIOUR, ended, Status.FIRST, 0.0, self._select(obs, ended), masks)
        return False

    def render(self) -> Any:
        """The first env's frame."""
        frames = self.wrapped.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.wrapped.close()

    def _reset(self, **arguments: Any) -> tuple[Any, Any]:
        result = self.wrapped.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            fix = "Return (observations, info), where info is one dict for all the envs."
            raise InputError(f"reset returned {reprlib.repr(result)}. {fix}")
        return result

    def _step(self, actions: Any) -> tuple[Any, Array, Array, Array, Any]:
        """`actions` is for the envs that are playing. The others ignore theirs."""
        space = self._spec.actions
        if self._is_playing.all():
            self._actions = space.arrays(actions)
        elif actions is not None:
            self._actions = [array.copy() for array in self._actions]  # The env may have kept them.
            for array, new in zip(self._actions, space.arrays(actions), strict=True):
                array[self._is_playing] = new
        result, shape = self.wrapped.step(space.assemble(iter(self._actions))), self._all.shape
        try:
            obs, reward, terminated, truncated, info = result
            reward = np.array(reward, np.float32).reshape(shape)
            terminated = np.asarray(terminated, np.bool_).reshape(shape)
            return obs, reward, terminated, np.asarray(truncated, np.bool_).reshape(shape), {**info}
        except (TypeError, ValueError):
            raise InputError(
                f"step returned {reprlib.repr(result)}. Return (observations, rewards, terminated, "
                "truncated, info), with an entry for each env in the first four, and a dict."
            ) from None

    def _add_final_rows(
        self, out: StepWriter, has_ended: Array, status: Array, reward: Array, info: Any
    ) -> None:
        if (final := info.get("final_obs")) is None:
            raise InputError(
                'An episode ended, and info has no "final_obs". In the autoreset mode SAME_STEP, '
                "put each last observation there."
            )
        ended = has_ended.nonzero()[0]
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            empty: Any = utils.create_empty_array(self.observation_space, len(ended))
            obs = utils.concatenate(self.observation_space, [final[at] for at in ended], empty)
        else:
            obs = self._select(final, ended)
        masks = self._masks_in_info(info.get("final_info", {}))
        masks = None if masks is None else masks[ended]
        out.add_batch(BEHAVIOUR, ended, status[ended], reward[ended], obs, masks)

    def _select(self, obs: Any, envs: Array) -> Any:
        arrays = self._codec.encode_batch(obs, len(self._all))
        return self._spec.observations.assemble(array[envs] for array in arrays)

    def _masks(self, obs: Any, info: Mapping[str, Any]) -> Array | None:
        """[envs, choices]: what all of the env's masks allow. None leaves any in `obs` to apply."""
        masks = self._masks_in_info(info)
        if self._mask_method is None or not self._spec.branches:
            return masks
        others = self._codec.masks(obs, masks, len(self._all))
        return np.asarray(self._codec.masks(None, self._mask_method(), len(self._all)) & others)

    def _masks_in_info(self, info: Mapping[str, Any]) -> Array | None:
        if (given := info.get("action_mask")) is None:
            return None
        if isinstance(given, Mapping):
            given = trees.unbatch({k: x for k, x in given.items() if k[0] != "_"}, "action_mask")
        is_missing = ~np.asarray(info.get("_action_mask", True))[..., None]
        return np.asarray(self._codec.masks(None, given, len(self._all)) | is_missing)

    def _require_next_step_mode(self, info: Any, reward: Array, has_ended: Array) -> None:
        is_resetting = ~self._is_playing
        has_final = "final_obs" in info or "final_observation" in info
        if has_final or reward[is_resetting].any() or has_ended[is_resetting].any():
            raise InputError(f"This vector env does not reset on the next step. {_DECLARE}")


def _autoreset_mode(env: Any) -> AutoresetMode | None:
    # The attribute comes first, because some envs share one `metadata` among all their instances.
    own = getattr(getattr(env, "unwrapped", env), "autoreset_mode", None)
    if (mode := own or env.metadata.get("autoreset_mode")) is None:
        print(f"The vector env is assumed to reset on the next step. {_DECLARE}", file=sys.stderr)
        return None
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(f"The vector env's autoreset mode is {mode!r}. {_DECLARE}") from None


def _find_mask_method(env: Any) -> Callable[[], Any] | None:
    """The `action_masks()` of the vector env, or else of each env inside it."""
    inner = getattr(env, "unwrapped", env)
    for layer in env, inner:
        if callable(method := getattr(layer, "action_masks", None)):
            return method  # type: ignore[no-any-return]
    if hasattr(inner, "env_fns") and all(inner.call("has_wrapper_attr", "action_masks")):
        return functools.partial(inner.call, "action_masks")
    return None


def _info_of(info: Mapping[Any, Any], env: int, count: int) -> dict[Any, Any]:
    """One env's part of the `info` of `count` envs. "_KEY" marks the envs that have KEY."""
    own = {}
    for key, values in info.items():
        is_absent = f"_{key}" in info and not info[f"_{key}"][env]
        if is_absent or str(key).startswith("_") or key in _NOT_METRICS:
            continue
        if isinstance(values, Mapping):
            own[key] = _info_of(values, env, count)
        else:
            is_batch = isinstance(values, list) or bool(getattr(values, "shape", ()))
            own[key] = values[env] if is_batch and len(values) == count else values
    return own


def _record(out: StepWriter, info: Mapping[Any, Any], counts: Array, prefix: str = "") -> None:
    """Record the mean of each number in `info`, over the envs marked in `counts`, [envs]."""
    for key, values in islice(info.items(), 2 * MAX_KEYS):
        if str(key).startswith("_") or key in _NOT_METRICS:
            continue
        has_value = counts & info.get(f"_{key}", True)
        if isinstance(values, Mapping):
            _record(out, values, has_value, f"{prefix}{key}/")
        elif isinstance(values, np.ndarray) and values.shape == counts.shape:
            is_number = values.dtype.kind in "fiub"
            if is_number and (kept := values[has_value & np.isfinite(values)]).size:
                out.record({f"{prefix}{key}": kept.mean()}, kept.size)
        elif np.isscalar(values):
            out.record({f"{prefix}{key}": values})
