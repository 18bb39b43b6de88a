"""Names that scripts import but that need no behaviour: for annotations, and small helpers."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

from paceline.errors import InputError, is_installed

T = TypeVar("T")

FLOAT_MIN, FLOAT_MAX = -3.4e38, 3.4e38
NotProvided = type("NotProvided", (), {})
"""As the value of an option, it leaves that option as it is."""
DefaultModelConfig = dict


class Columns:
    """The keys of a batch."""

    OBS = CUR_OBS = "obs"
    NEXT_OBS, ACTIONS, REWARDS, INFOS = "new_obs", "actions", "rewards", "infos"
    TERMINATEDS, TRUNCATEDS = "terminateds", "truncateds"
    ACTION_DIST_INPUTS, ACTION_LOGP = "action_dist_inputs", "action_logp"
    VF_PREDS, EMBEDDINGS, STATE_IN, STATE_OUT = "vf_preds", "embeddings", "state_in", "state_out"


class SampleBatch(dict[str, Any], Columns):
    pass


class FlattenObservations:
    """Paceline's networks flatten any observation, so this changes only a custom module's input."""

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        device: Any = None,
        *,
        multi_agent: bool = False,
        agent_ids: Any = None,
    ) -> None:
        self.agent_ids = agent_ids


class FileLoggerCallback:
    """One of Tune's JSON, CSV and TensorBoard loggers."""


class Unavailable:
    """An argument that RLlib passes and Paceline cannot. Any use of it says why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise AttributeError(self._reason)

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


class OnlyForAnnotations:
    """Each name that scripts import only to annotate or to subclass is a subclass of this."""

    instead: ClassVar[str]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        name = next(x for x in type(self).__mro__ if x.__base__ is OnlyForAnnotations).__name__
        raise InputError(f"{name} is here only for annotations. {self.instead}. See docs/rllib.md.")

    def __class_getitem__(cls, item: Any) -> type:
        return cls


def override(parent: type) -> Callable[[T], T]:
    return unchanged


def unchanged(decorated: T) -> T:
    return decorated


def try_import_torch(error: bool = False) -> tuple[Any, Any]:
    if not (error or is_installed("torch")):
        return None, None
    torch = importlib.import_module("torch")
    return torch, torch.nn


def try_import_tf(error: bool = False) -> tuple[None, None, None]:
    if error:
        raise InputError("TensorFlow models are not supported. Write the model in PyTorch.")
    return None, None, None


def convert_to_numpy(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: convert_to_numpy(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return type(x)(map(convert_to_numpy, x))
    return x.numpy(force=True) if hasattr(x, "detach") else x


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis, keepdims=True)


def unsquash_action(action: Any, action_space_struct: Any) -> Any:
    """From [-1, 1] to the bounds of a Box."""
    low, high = (getattr(action_space_struct, bound, np.inf) for bound in ("low", "high"))
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        return action
    return np.clip(low + (action + 1) * (high - low) / 2, low, high)
