"""MLflow on a local store, and W&B offline, with the real libraries."""

import json
import socket

import helpers
import judged
import psutil
import pytest
from helpers import train

import paceline as pl

pytestmark = pytest.mark.slow

OPTIONS = {"workers": 0, "report_every": 128, "eval_every": 256, "eval_episodes": 2}


@pytest.fixture(autouse=True)
def _nothing_leaves_this_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path.as_posix()}/mlflow.db"}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    settings |= dict.fromkeys(("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), tmp_path)
    for key, value in (settings | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(key, str(value))
    monkeypatch.setattr("paceline.training.tracking.CLOSING_SECONDS", 120)  # For a busy machine.


def trained_and_resumed(out, track):
    train(judged.Counted, out=out, track=track, eval_video=True, **OPTIONS)
    result = pl.train(judged.Counted, out=out, resume=True, steps=512, progress=False, workers=0)
    assert helpers.events(out, "tracker") == []
    return result


def test_mlflow_gets_everything_in_one_run_across_a_resume(out):
    mlflow = pytest.importorskip("mlflow")
    result, client = trained_and_resumed(out, "mlflow"), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("paceline").experiment_id])
    assert (run.info.status, run.data.params["hidden"]) == ("FINISHED", "[16]")
    assert run.data.tags["resumed_with.steps"] == "512"
    records = helpers.records(out / "metrics.jsonl")
    for key in "loss", "success_rate", "eval/return_mean":
        logged = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, key))
        assert logged == [(x["steps"], x[key]) for x in records if key in x]
    assert len(client.list_artifacts(run.info.run_id)) == 3
    agent = pl.load(client.download_artifacts(run.info.run_id, "agent.safetensors"))
    assert agent.weights_sha256() == result.agent.weights_sha256()


def wandb_records(path):
    """After a 7-byte header, the file is a LevelDB log of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while (at := at + (0 if -at % 32768 >= 7 else -at % 32768)) < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(parts)
            parts = b""


def test_wandb_gets_everything_under_one_id_across_a_resume(out, tmp_path):
    pytest.importorskip("wandb")
    run_id = trained_and_resumed(out, "wandb").summary["run_id"]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in record.history.item}
        for record in records
    ]
    assert [row["steps"] for row in rows if "loss" in row] == [128, 256, 384, 512]
    assert [row["steps"] for row in rows if "eval/return_mean" in row] == [256, 512]
    assert any(x.key == "hidden" for record in records for x in record.config.update)
    assert [x.artifact.name for x in records if x.artifact.name] == [f"agent-{run_id}"] * 2


def test_a_server_that_never_answers_costs_one_warning(out, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setattr("paceline.training.tracking.CLOSING_SECONDS", 0.1)
    before = psutil.Process().children(recursive=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        server.settimeout(120)
        running = helpers.trainer(judged.Counted, out=out, track="mlflow", **OPTIONS)
        with running, server.accept()[0]:
            list(running)
    assert (
        running.summary["weights_sha256"]
        == train(judged.Counted, **OPTIONS).summary["weights_sha256"]
    )
    (warning,) = helpers.events(out, "tracker")
    assert "did not answer" in warning["message"]
    assert psutil.Process().children(recursive=True) == before


def test_a_tracker_that_fails_is_named_and_the_run_finishes(out, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://at-all")
    assert train(judged.Counted, out=out, track="mlflow", workers=0).summary["status"] == "finished"
    (warning,) = helpers.events(out, "tracker")
    assert "nowhere://at-all" in warning["message"]
