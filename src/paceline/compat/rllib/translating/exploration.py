"""Translates `exploration_config` and `target_entropy`: to settings if possible, else to a rule."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.algos.shared.exploration import Choice
from paceline.compat.rllib.names.stand_ins import softmax
from paceline.compat.rllib.options import Options, note
from paceline.compat.rllib.spaces import to_gymnasium
from paceline.compat.rllib.translating import blocks
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.errors import InputError, suggestion

_FOR_Q_VALUES = "EpsilonGreedy", "PerWorkerEpsilonGreedy", "SoftQ", "Random"
_FOR_POLICIES = (
    "StochasticSampling",
    "Curiosity",
    "GaussianNoise",
    "OrnsteinUhlenbeckNoise",
    "Random",
)
_EPSILON = {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10_000}
_NOISE_SCALE = {"initial_scale": 1.0, "final_scale": 0.02, "scale_timesteps": 10_000}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "EpsilonGreedy": _EPSILON | {"warmup_timesteps": 0},
    "PerWorkerEpsilonGreedy": {},
    "SoftQ": {"temperature": 1.0},
    "Random": {},
    "StochasticSampling": {"random_timesteps": 0},
    "Curiosity": {"eta": 1.0, "lr": 1e-3, "feature_dim": 288, "sub_exploration": None},
    "GaussianNoise": _NOISE_SCALE | {"random_timesteps": 1000, "stddev": 0.1},
    "OrnsteinUhlenbeckNoise": _NOISE_SCALE
    | {"random_timesteps": 1000, "ou_theta": 0.15, "ou_sigma": 0.2, "ou_base_scale": 0.1},
}
_CURIOSITY_LAYERS = (
    *("beta", "feature_net_config", "inverse_net_hiddens", "inverse_net_activation"),
    *("forward_net_hiddens", "forward_net_activation"),
)


def needs_spec(opts: Options) -> bool:
    has_config = bool(opts.get("exploration_config"))
    needs_rule = has_config and _kind(opts) not in ("EpsilonGreedy", "Curiosity")
    return needs_rule or opts.get("target_entropy") is not None


def settings(opts: Options, offset: int, spec: Spec | None) -> dict[str, Any]:
    """Without a `spec`, what needs one is only checked."""
    return _target_entropy(opts.get("target_entropy"), spec) | _from_config(opts, offset, spec)


def _target_entropy(nats: float | None, spec: Spec | None) -> dict[str, Any]:
    """RLlib's is of the whole action. Ours is for each continuous one, or a share of the most."""
    if nats is None or spec is None:
        return {}
    if spec.continuous:
        return {"target_entropy": nats / spec.continuous}
    if not 0 <= nats < (most := sum(map(math.log, spec.branches))):
        raise InputError(f"For these actions, target_entropy should be from 0 to under {most:.3g}.")
    return {"target_entropy_share": nats / most}


def _from_config(opts: Options, offset: int, spec: Spec | None) -> dict[str, Any]:
    if "exploration_config" not in opts:
        return {}
    kind, given = _kind(opts), opts["exploration_config"]
    ignored = _CURIOSITY_LAYERS if kind == "Curiosity" else ()
    blocks.check_keys(given, "exploration_config", "type", *_DEFAULTS[kind], ignored=ignored)
    own = _DEFAULTS[kind] | given
    if kind == "EpsilonGreedy":
        start = own["warmup_timesteps"]
        end = start + own["epsilon_timesteps"]
        points = [(start, own["initial_epsilon"]), (end, own["final_epsilon"])]
        epsilon = points if opts["epsilon"] is None else opts["epsilon"]
        return {"epsilon": blocks.scheduled("epsilon", epsilon, offset)}
    if kind == "Curiosity":
        inner = own["sub_exploration"] or {}
        if inner.get("type", "StochasticSampling") != "StochasticSampling":
            raise InputError("Curiosity's sub_exploration can only be StochasticSampling here.")
        hidden = [own["feature_dim"]]
        return {"curiosity": own["eta"], "curiosity_lr": own["lr"], "curiosity_hidden": hidden}
    rule = spec and _rule(kind, own, spec.actions, opts["num_rollout_workers"] or 0, offset)
    return {"exploration": rule} if rule else {}


def _rule(kind: str, own: Options, actions: Space, workers: int, offset: int) -> Any:
    space, random_steps = to_gymnasium(actions), own.get("random_timesteps", np.inf) - offset
    if kind == "SoftQ":
        return _SoftQ(space, own["temperature"])
    if kind == "PerWorkerEpsilonGreedy":
        note("PerWorkerEpsilonGreedy gives each episode the epsilon of a random worker.")
        return _PerWorkerEpsilon(space, max(2, workers))
    if not kind.endswith("Noise"):
        return _RandomAtFirst(space, random_steps) if own.get("random_timesteps", 1) else None
    if actions.kind != "Box":
        raise InputError(f"{kind} needs a Box of actions, and this env has {actions}.")
    note(f"{kind} is added to an action that the policy has sampled, not to its likeliest.")
    return _Noise(space, random_steps, own)


def _kind(opts: Options) -> str:
    kinds = _FOR_Q_VALUES if "epsilon" in opts else _FOR_POLICIES
    given = opts["exploration_config"].get("type", kinds[0])
    if (kind := getattr(given, "__name__", str(given)).rpartition(".")[2]) not in kinds:
        problem = f"exploration_config's type {kind!r} is not supported for this algorithm."
        raise InputError(f"{problem} {suggestion('', kinds)}")
    return kind


# Exploration rules


@dataclass(frozen=True)
class _SoftQ:
    space: Any
    temperature: float

    def __call__(self, choice: Choice) -> Any:
        chances = softmax(choice.scores / self.temperature)
        return self.space.start + choice.rng.choice(len(chances), p=chances)


@dataclass(frozen=True)
class _PerWorkerEpsilon:
    """The epsilons of Ape-X (arXiv:1803.00933)."""

    space: Any
    workers: int
    memory = 1

    def __call__(self, choice: Choice) -> Any:
        if not choice.memory[0]:
            worker = choice.rng.integers(self.workers)
            choice.memory[0] = 0.4 ** (1 + 7 * worker / (self.workers - 1))
        if choice.rng.random() >= choice.memory[0]:
            return choice.action
        return self.space.start + choice.rng.choice(np.flatnonzero(choice.mask))


@dataclass(frozen=True)
class _RandomAtFirst:
    space: Any
    random_steps: float

    def __call__(self, choice: Choice) -> Any:
        if choice.steps >= self.random_steps:
            return self._later(choice)
        space = copy.deepcopy(self.space)  # Several threads act at once.
        space.seed(int(choice.rng.integers(2**31)))
        return space.sample(None if choice.mask.all() else choice.mask.astype(np.int8))

    def _later(self, choice: Choice) -> Any:
        return choice.action


@dataclass(frozen=True)
class _Noise(_RandomAtFirst):
    """Gaussian, or with the options `ou_...` an Ornstein-Uhlenbeck process."""

    given: Options

    @property
    def memory(self) -> int:
        return int(self.space.low.size)

    def _later(self, choice: Choice) -> Any:
        given, normal = self.given, choice.rng.normal(size=self.space.shape)
        done = min(1, (choice.steps - self.random_steps) / given["scale_timesteps"])
        scale = given["initial_scale"] + done * (given["final_scale"] - given["initial_scale"])
        width = np.nan_to_num(self.space.high - self.space.low, posinf=1.0)
        if "stddev" in given:
            return choice.action + scale * given["stddev"] * normal * width / 2
        state = choice.memory.reshape(normal.shape)
        state += given["ou_sigma"] * normal - given["ou_theta"] * state
        return choice.action + scale * given["ou_base_scale"] * state * width
