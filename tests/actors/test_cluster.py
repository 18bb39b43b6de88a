"""Runs and sweeps on a real Ray cluster of three nodes. The last test kills one."""

import socket

import cluster
import games
import helpers
import pytest
import toys

import paceline as pl
from paceline.actors.cluster.remote_pool import spread
from paceline.tools.sweeps.job import Job
from paceline.tools.sweeps.remote_process import JobActor

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", helpers.ENVIRONMENT["PYTHONPATH"])
        with cluster.started(1, 1, 1) as running:
            for key, value in running.environment.items():
                patch.setenv(key, value)
            yield running


def test_workers_are_spread_by_the_free_cpus():
    assert spread(3, {"a": 8, "b": 8, "c": 1}) == {"a": 1, "b": 1, "c": 1}
    assert spread(6, {"a": 8, "b": 2}) == {"a": 5, "b": 1}
    assert spread(99, {"a": 2, "b": 1}) == {"a": 2, "b": 1}


@pytest.mark.slow
def test_an_address_where_nothing_listens_is_refused(nodes, out):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(pl.InputError, match="No cluster answers at 127"):
            helpers.train(toys.Match, cluster=f"127.0.0.1:{unused.getsockname()[1]}", out=out)
    assert not out.exists()


@pytest.mark.slow
def test_a_request_that_cannot_be_met_fails_with_both_numbers(nodes):
    with pytest.raises(pl.InputError, match="needs 7 CPUs, and the cluster has 3"):
        helpers.train(toys.Match, workers=7, cluster=nodes.address)


@pytest.mark.slow
@pytest.mark.parametrize("env", [toys.Recall, games.Visitors])
def test_three_nodes_give_the_same_weights_as_none(nodes, out, env):
    options = {"envs": 5, "memory": 4, "sequence_length": 4}
    far = helpers.train(env, cluster=nodes.address, out=out, **options).summary
    assert far["weights_sha256"] == helpers.train(env, **options).summary["weights_sha256"]
    assert list(helpers.events(out, "cluster")[0]["workers"].values()) == [1, 1, 1]


def test_a_node_that_cannot_see_the_sweep_sends_its_run_back(tmp_path):
    attendant = JobActor()
    job = Job.of("a", tmp_path / "a", lambda folder: (folder / "made").write_text("hi"), 60, None)
    answer = attendant.exchange(job, tmp_path / "no such marker")
    while answer[0] is None:
        answer = attendant.exchange()
    assert (answer[0].result, answer[1], list(tmp_path.iterdir())) == (2, {"made": b"hi"}, [])


@pytest.mark.slow
def test_a_sweep_runs_on_the_cluster(nodes, out):
    options = {"steps": 128, "seeds": 2, "progress": False, **helpers.SMALL["ppo"]}
    (trial,) = pl.sweep("toys:Match", out=out, cluster=nodes.address, **options).trials
    assert len(trial.scores) == 2


@pytest.mark.slow
def test_a_lost_nodes_envs_move_elsewhere(nodes, out):
    options = {"envs": 6, "steps": 1280, "report_every": 128, "out": out}
    with helpers.trainer(toys.Match, cluster=nodes.address, **options) as trainer:
        for report in trainer:
            if 128 <= report.steps < 256:
                nodes.kill_a_node()
    assert (trainer.summary["status"], trainer.summary["restarts"]) == ("finished", 1)
    assert [event["fault"] for event in helpers.events(out, "fault")] == ["node"]
