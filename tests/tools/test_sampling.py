"""TPE, alone and in a sweep."""

import json
import math

import helpers
import numpy as np
import pytest
import toys

import paceline as pl
from paceline.tools.sweeps import space
from paceline.tools.sweeps.sampling import TPE

SWEEP = {"env": "toys:Match", "steps": 256, "workers": 0, **helpers.SMALL["ppo"]}
SWEEP |= {"search": {"lr": {"loguniform": [1e-5, 1e-1]}}, "samples": 3}
SWEEP["sampler"] = {"kind": "tpe", "batch": 2}


def test_it_closes_in_on_the_best_values_of_every_kind_of_range():
    arrays = [np.zeros(2), np.ones(2), np.full(2, 2)]
    search = {"lr": {"loguniform": [1e-6, 1]}, "n": {"randint": [0, 20]}, "array": arrays}
    tpe = TPE(space.read_search(search), seed=0)

    def loss(x):
        return abs(math.log10(x["lr"]) + 4) + abs(x["n"] - 15) / 5 + abs(x["array"][0] - 1)

    trials = space.trials(tpe.ranges, 4, 0)
    while len(trials) < 40:
        trials += map(tpe.values_at, tpe.choose(sorted(trials, key=loss), 4))
    at_random = np.median([loss(x) for x in space.trials(tpe.ranges, 200, 1)])
    assert np.median([loss(x) for x in trials[-12:]]) < at_random / 2
    assert all(type(x["n"]) is int and 0 <= x["n"] < 20 for x in trials)


def test_it_repeats_no_trial_and_ends_when_all_are_tried():
    tpe = TPE(space.read_search({"a": [1, 2, 3]}), seed=0)
    assert [tpe.values_at(x) for x in tpe.choose([{"a": 3}, {"a": 1}], 4)] == [{"a": 2}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": "bayes"}, "kind should be 'tpe'"),
        ({"samples": 2}, "first 2 trials are random"),
        ({"search": {}}, "nothing to choose"),
        ({"samples": 10**6}, "the limit is 10,000"),
        ({"env": "godot:editor"}, "cannot press Play"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(settings, message, out):
    with pytest.raises(pl.InputError, match=message):
        pl.sweep(out=out, **SWEEP | settings)
    assert not out.exists()


@pytest.mark.slow
def test_a_killed_sweep_chooses_the_same_trials_as_an_unbroken_one(out, tmp_path):
    settings = SWEEP | {"scheduler": {"kind": "asha", "interval": 192}}
    (file := tmp_path / "sweep.yaml").write_text(json.dumps(settings))
    with helpers.started("sweep", file, "--out", out, "--set", "parallel=1") as process:
        helpers.wait_until((out / "trial-3" / "seed-0").exists, 120)
        process.kill()
    resumed = pl.sweep(config=file, out=out, resume=True, progress=False)
    unbroken = pl.sweep(config=file, out=tmp_path / "unbroken", parallel=2, progress=False)
    chosen = [{x.name: x.settings for x in results.trials} for results in (resumed, unbroken)]
    assert (chosen[0], len(chosen[0])) == (chosen[1], 3)
    assert {x.runs[0].status for x in resumed.trials} <= {"finished", "pruned"}
    with pytest.raises(pl.InputError, match="cannot change the sampler"):
        pl.sweep(config=file, out=out, resume=True, search={"lr": {"uniform": [0, 1]}})


@pytest.mark.slow
def test_with_pbt_each_batch_is_a_population(out):
    settings = SWEEP | {"env": toys.Match, "scheduler": {"kind": "pbt", "interval": 192}}
    results = pl.sweep(out=out, progress=False, **settings)
    assert [trial.runs[0].status for trial in results.trials] == ["finished"] * 3
    assert len({helpers.summary(x.runs[0].out)["run_id"] for x in results.trials}) == 3
