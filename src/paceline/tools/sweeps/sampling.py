"""A sweep's `sampler` setting: Optuna's TPE chooses each batch of trials from the earlier results.

Optuna keeps no state here. It is given the results afresh for each batch, so `sweep.json` has all
that a resume needs, and the choices are the same however many runs train at once.
"""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from paceline.core import seeds
from paceline.errors import require_extra
from paceline.settings.base import Settings
from paceline.settings.values import Count
from paceline.tools.sweeps.space import Grid, RandomRange

Point = dict[str, float]
"""A trial's values as numbers. A choice is its index, since its value may be any object."""

_TRIES_EACH = 50  # For a point that no trial has had.


class SamplerSettings(Settings):
    kind: Literal["tpe"]
    batch: Count = 4
    """How many trials are chosen at a time. The first batch is random."""


def read_sampler(given: Any) -> SamplerSettings | None:
    if given is None or isinstance(given, SamplerSettings):
        return given
    if not isinstance(given, str | Mapping):
        raise ValueError("should be random or tpe, or a dict such as {kind: tpe, batch: 8}")
    given = {"kind": given.lower()} if isinstance(given, str) else given
    return None if given == {"kind": "random"} else SamplerSettings(**given)


class TPE:
    """The tree-structured Parzen estimator (arXiv:2304.11127). It takes a list as a choice."""

    def __init__(self, ranges: Mapping[str, Grid | RandomRange], seed: int) -> None:
        require_extra("optuna", "optuna")
        self._seed = seed
        self.ranges = {
            key: RandomRange(x.draw, values=x.values) if isinstance(x, Grid) else x
            for key, x in ranges.items()
        }

    def values_at(self, point: Point) -> dict[str, Any]:
        own = self.ranges.items()
        return {key: x.values[int(point[key])] if x.values else point[key] for key, x in own}

    def choose(self, ranked: Sequence[Mapping[str, Any]], count: int) -> list[Point]:
        """`ranked` has the values of the trials so far, best first. TPE reads only that order.

        Returns fewer than `count` if it finds no more that are new.
        """
        import optuna

        space = {key: _distribution(x) for key, x in self.ranges.items()}
        known = list(filter(None, map(self._point_of, ranked)))
        seed = seeds.derive(self._seed, "tpe", len(ranked)) % 2**32
        with contextlib.ExitStack() as stack:
            stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # A constant liar counts the trials just chosen as bad, which keeps a batch varied.
            options = {"n_startup_trials": 1, "multivariate": True, "constant_liar": True}
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, **options))
            for rank, point in enumerate(known):
                study.add_trial(optuna.create_trial(params=point, distributions=space, value=rank))
            chosen: list[Point] = []
            for _ in range(_TRIES_EACH * count):
                if len(chosen) < count and (point := study.ask(space).params) not in known + chosen:
                    chosen.append(point)
        return chosen

    def _point_of(self, values: Mapping[str, Any]) -> Point | None:
        with contextlib.suppress(ValueError):  # PBT has stored it in another form.
            own = self.ranges.items()
            return {k: _index(x.values, values[k]) if x.values else values[k] for k, x in own}
        return None


def _index(choices: Sequence[Any], value: Any) -> int:
    """By identity if it can, since `==` fails on arrays."""
    same = [at for at, choice in enumerate(choices) if choice is value]
    return same[0] if same else choices.index(value)


def _distribution(searched: RandomRange) -> Any:
    from optuna import distributions

    low, high = searched.bounds
    if searched.values:
        return distributions.CategoricalDistribution(range(len(searched.values)))
    if searched.kind == "randint":
        return distributions.IntDistribution(int(low), int(high))
    return distributions.FloatDistribution(low, high, log=searched.kind == "loguniform")
