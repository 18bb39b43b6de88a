"""A source that is added through the registry, whose simulator steps several envs as arrays."""

import helpers
import numpy as np
import pytest
import toys

import paceline as pl
from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs import registry
from paceline.workers.pool import split_envs


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(registry.SOURCES, "batched:", "batched:CountersSource")


def rounds_of(pool, count):
    rounds, dtype = [pool.receive()["agent"]], pool.description.specs["agent"].action_dtype
    for _ in range(count):
        pool.send({"agent": np.zeros(pool.envs, dtype)})
        rounds.append(pool.receive()["agent"])
    return rounds


def test_rows_are_in_env_order_and_keep_the_last_observation():
    with helpers.pool_of("batched:", envs=5, workers=0) as pool:
        *_, rows = rounds_of(pool, 2)
    # Instances of 3 and 2 envs. The first env of each ends after two steps.
    assert rows["env"].tolist() == [0, 0, 1, 2, 3, 3, 4]
    assert rows["status"][:3].tolist() == [Status.TERMINATED, Status.FIRST, Status.MIDDLE]
    assert rows["obs"][:, 1].tolist() == [2, 0, 2, 2, 2, 0, 2]


def test_no_instance_is_divided_among_workers_or_nodes():
    assert split_envs(range(8), 3, [1, 1]) == [range(3), range(3, 8)]
    assert split_envs(range(3, 8), 3, [1, 1]) == [range(3, 6), range(6, 8)]
    assert split_envs(range(8), 1, [3, 1]) == [range(6), range(6, 8)]


@pytest.mark.slow
def test_it_learns_the_same_weights_on_any_number_of_workers():
    runs = [helpers.train("batched:", envs=8, steps=2048, lr=0.01, workers=n) for n in (0, 1, 2)]
    assert len({run.summary["weights_sha256"] for run in runs}) == 1
    assert pl.evaluate(runs[0], episodes=3, workers=0).returns == [2, 2, 2]
    assert pl.check("batched:", steps=50).ok


@pytest.mark.parametrize(
    ("how", "lost"), [("raise", [0, 1, 2]), ("nan", [0, 1, 2]), ("exit", range(6))]
)
def test_a_fault_ends_the_episodes_of_its_whole_instance(tmp_path, how, lost):
    kwargs = {"how": how, "marker": str(tmp_path / "marker")}
    with helpers.pool_of("batched:", envs=6, env_kwargs=kwargs) as pool:
        rows = np.concatenate(rounds_of(pool, 25))
    assert rows["env"][rows["status"] == Status.LOST].tolist() == list(lost)
    assert [event.facts["env"] for event in pool.events] == [0]
    assert np.isfinite(rows["obs"]).all()


@pytest.mark.slow
def test_training_survives_a_crash(tmp_path):
    kwargs = {"how": "exit", "marker": str(tmp_path / "marker")}
    summary = helpers.train("batched:", envs=8, steps=512, workers=2, env_kwargs=kwargs).summary
    assert (summary["status"], summary["restarts"]) == ("finished", 1)


class NoSpecs(toys.Crowd):
    def __init__(self):
        pass


class Crowded(toys.Crowd):
    def reset(self, seed, out):
        out.add("runner", 3, Status.FIRST, 0, [0, 0])


@pytest.mark.parametrize(("env", "fix"), [(NoSpecs, "Set self.specs"), (Crowded, "no agent 3")])
def test_a_simulators_mistakes_get_their_fix(env, fix):
    with pytest.raises(pl.InputError, match=fix), helpers.pool_of(env, workers=0):
        pass


class Scripted(pl.Simulator):
    """One agent begins, and then each step adds rows of these statuses and returns `result`."""

    def __init__(self, statuses, result=False, name="p"):
        self.specs = {"p": pl.Spec.from_spaces(toys.UNBOUNDED, toys.UNBOUNDED)}
        self.statuses, self.result, self.name = statuses, result, name

    def reset(self, seed, out):
        out.add("p", 0, Status.FIRST, 0, [0, 0])

    def step(self, actions, out):
        for status in self.statuses:
            out.add(self.name, 0, status, 0, [0, 0])
        return self.result


@pytest.mark.parametrize(
    ("script", "fix"),
    [
        ({"statuses": [Status.MIDDLE] * 2}, "another row before it could act"),
        ({"statuses": [Status.FIRST]}, "is in an episode"),
        ({"statuses": [Status.TERMINATED, Status.MIDDLE]}, "is in no episode"),
        ({"statuses": [np.True_]}, "Give a pl.StepStatus"),
        ({"statuses": [Status.MIDDLE], "result": True}, "p 0 has not ended"),
        ({"statuses": [Status.MIDDLE], "result": (0, 0, False, False, {})}, "several values"),
        ({"statuses": [Status.MIDDLE], "name": "P"}, "Did you mean 'p'"),
    ],
)
def test_rows_in_an_impossible_order_are_refused(script, fix):
    with helpers.pool_of(Scripted, workers=0, env_kwargs=script) as pool:
        spec = pool.description.specs["p"]
        pool.receive()
        pool.send({"p": np.zeros(1, spec.action_dtype)})
        with pytest.raises(pl.InputError, match=fix):
            pool.receive()


def test_open_ended_is_stored_as_before():
    stored = toys.Crowd().specs["runner"].to_json() | {"open_ended": True}
    spec = Spec.from_json(stored)
    assert (spec.has_sparse_slots, spec.export_form, spec.to_json()) == (True, "unity", stored)
    assert Spec.from_json(other := stored | {"export_form": "godot"}).to_json() == other
