"""Unity games as envs, against a fake game."""

import os
import socket
import struct
import sys

import helpers
import numpy as np
import psutil
import pytest
from helpers import free_port
from learning import quick

import paceline as pl
from paceline.config.resolving import resolve
from paceline.core.spaces import Space, image_axes
from paceline.envs.unity import messages, side_channels
from paceline.envs.unity.sensors import Sensor
from paceline.tools.evaluate import _source

FAKE_EDITOR = [sys.executable, helpers.TESTS / "fake_game.py"]


@pytest.mark.slow
def test_a_game_trains_evaluates_and_is_closed(build, out, tmp_path):
    game = pl.UnityEnv(build, args=["--log", tmp_path / "log"], time_scale=7, no_graphics=True)
    params = {"mass": 2.5, "wind": {"uniform": [1, 2]}}
    options = {"steps": 2400, "envs": 2, "out": out, "env_params": params, "progress": False}
    summary = pl.train(game, **options, **quick("ppo")).summary
    assert (summary["restarts"], list(summary["policies"])) == (0, ["My Agent"])
    assert sum(record["info/Ticks/sum"] for record in helpers.records(out / "metrics.jsonl")) == 802

    log = helpers.records(tmp_path / "log")
    starts = [entry for entry in log if "seed" in entry]
    assert len({entry["seed"] for entry in starts}) == sum("closed" in entry for entry in log) == 2
    assert starts[0]["arguments"][:3] == ["-nographics", "-batchmode", "--mlagents-port"]
    payloads = [bytes.fromhex(entry["payload"]) for entry in log if "payload" in entry]
    assert struct.pack("<if", 2, 7) in payloads
    assert b"\4\0\0\0mass" + struct.pack("<if", 0, 2.5) in payloads
    assert not any(helpers.is_running(entry["pid"]) for entry in starts)

    evaluation = pl.evaluate(out, episodes=3)
    assert evaluation.capped == 0
    assert evaluation.return_mean == pytest.approx(1 + (4 + 3 + 2) / 3, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--old"]], ids=["channels first", "channels last"])
def test_images_sets_and_masks_arrive_alike_from_old_and_new_games(build, flags):
    with helpers.pool_of(pl.UnityEnv(build, args=["--rich", *flags])) as pool:
        (row, *_), spec = pool.receive()["My Agent"], pool.description.specs["My Agent"]
    plane = np.arange(48).reshape(6, 8)
    assert np.array_equal(row["obs.1"], [plane + 2, plane + 100])
    assert row["obs.1"].dtype == np.uint8
    assert row["obs.2"].tolist() == [[1, 2, 1], [0, 0, 0], [0, 0, 0]]
    assert (row["mask"].tolist(), spec.branches) == ([True, True, False], (3,))


@pytest.mark.parametrize(
    ("package", "shape", "order"),
    [
        ("2.0.1", [5, 6, 7], "HWC"),
        ("3.0.0-exp.1", [7, 5, 6], "HWC"),
        ("3.0.0", [7, 5, 6], "HWC"),
        ("4.0.0", [7, 5, 6], "HWC"),
        ("4.0.1", [7, 5, 6], "CHW"),
    ],
)
def test_an_uncompressed_image_is_read_in_the_order_that_its_package_sends(package, shape, order):
    image = np.arange(210, dtype=np.float32).reshape(7, 5, 6)
    kinds = [2, 2, 1] if package == "2.0.1" else [1, 2, 2]
    sent = messages.CLASSES["Observation"](shape=shape, dimension_properties=kinds)
    sent.floats.data.extend((image.transpose(1, 2, 0) if order == "HWC" else image).ravel())
    assert np.array_equal(Sensor(sent, package).read(sent), image)


@pytest.mark.slow
@pytest.mark.parametrize(("is_old", "first_row"), [(False, [0, 2, 4]), (True, [0, 1, 2])])
def test_a_run_from_the_first_release_keeps_its_order_of_pixels(build, is_old, first_row):
    game = pl.UnityEnv(build, args=["--grid"])
    stored = resolve(game, "ppo", {}).to_config()
    if is_old:
        del stored["env_kwargs"]["reorder_images"]
    for source in resolve(game, None, {}, stored=stored).source, _source(None, {}, stored):
        with helpers.pool_of(source.name, env_kwargs=source.kwargs) as pool:
            assert pool.receive()["My Agent"]["obs.1"][0, 0, 0, :3].tolist() == first_row


@pytest.mark.parametrize("shape", [(8, 8, 8), (6, 6, 7), (12, 10, 20)])
def test_a_sensors_height_and_width_are_not_guessed(shape):
    sent = messages.CLASSES["Observation"](shape=shape, dimension_properties=[1, 2, 2])
    space = Space.from_json(Sensor(sent, "3.0.0").space.to_json())
    assert (image_axes(space), image_axes(space.stacked(3))) == ((1, 2), (2, 3))


@pytest.mark.slow
def test_a_goal_sensor_and_barracuda_get_a_warning(build, out):
    helpers.train(pl.UnityEnv(build, args=["--old", "--goal"]), out=out, steps=64)
    log = (out / "output.log").read_text()
    assert (log.count("no hypernetwork"), log.count("Barracuda")) == (1, 1)


@pytest.mark.slow
def test_teams_and_behaviours_that_show_up_late_are_waited_for(build):
    brains = ["Striker?team=0", "Striker?team=1@5", "Goalie?team=1@9", "Referee?team=2@60"]
    game = pl.UnityEnv(build, args=["--brains", *brains])
    options = {"policies": {"Goalie": "poca"}, "self_play": {"team_change": 64}, "steps": 900}
    summary = pl.train(game, "poca", progress=False, **options, **helpers.SMALL["ppo"]).summary
    assert (summary["restarts"], list(summary["policies"])) == (0, ["Goalie", "Striker"])
    assert all(metrics["updates"] for metrics in summary["policies"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "fault"),
    [("crash", "crash"), ("1000", "hang"), ("quit", "crash")],
)
def test_a_build_that_fails_is_started_again_on_its_port(build, out, how, fault):
    game = pl.UnityEnv(build, args=["--fault", how, 50], port=free_port())
    summary = helpers.train(game, steps=200, step_timeout=2, out=out).summary
    assert (summary["status"], summary["restarts"]) == ("finished", 1)
    assert [event["fault"] for event in helpers.events(out, "fault")] == [fault]


@pytest.mark.slow
def test_the_editor_may_pause_and_play_again_and_ends_the_run_by_stopping(out):
    port = free_port()
    sessions = """
import subprocess, sys
for how in "leave", "quit":
    subprocess.run([*sys.argv[1:], "--fault", how, "30"])
"""
    editor = *FAKE_EDITOR, "--mlagents-port", port
    with helpers.started("-c", sessions, *editor, program=[sys.executable]):
        summary = helpers.train(pl.UnityEnv(port=port), steps=10**6, out=out).summary
    assert (summary["status"], summary["reason"]) == ("interrupted", "the Editor left play mode")
    assert (summary["restarts"], summary["steps"]) == (0, 2 * 29 * 3)

    with helpers.started("--mlagents-port", port, "--fault", 6, 10, program=FAKE_EDITOR):
        options = {"steps": 256, "step_timeout": 1, "resume": True}
        summary = helpers.train(pl.UnityEnv(port=port), out=out, **options).summary
    assert (summary["status"], summary["restarts"]) == ("finished", 0)
    assert "The Editor seems to be paused" in (out / "output.log").read_text()


@pytest.mark.slow
def test_it_listens_on_loopback_and_names_the_holder_of_a_port(build):
    with helpers.pool_of(f"unity:{build}") as pool:
        sockets = psutil.Process(pool.activity()[0]["pid"]).net_connections()
        addresses = {x.laddr.ip.removeprefix("::ffff:") for x in sockets if x.status == "LISTEN"}
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(pl.InputError, match=f"Port {port} is in use by .*{os.getpid()}"):
            helpers.train(pl.UnityEnv(build, port=port))


@pytest.mark.slow
def test_check_and_plan_take_a_game(build):
    findings = pl.check(f"unity:{build}", steps=50)
    assert findings.ok, findings
    assert pl.plan(f"unity:{build}", **helpers.SMALL["ppo"]).steps_per_second > 0


def test_mistakes_get_their_fix(build):
    for game, options, message in [
        ("unity:nowhere", {}, "no Unity build at .*nowhere"),
        ("unity:editor", {"envs": 2}, "single env"),
        (f"unity:{build}", {"env_kwargs": {"timescale": 1}}, "Did you mean 'time_scale'"),
        (f"unity:{build}", {"env_params": {"name": "text"}}, "only as a number"),
    ]:
        with pytest.raises(pl.InputError, match=message):
            helpers.train(game, **options)
    with pytest.raises(pl.InputError, match="cut short"):
        list(side_channels.frames(bytes(16) + b"\xff\xff\xff\xff"))
