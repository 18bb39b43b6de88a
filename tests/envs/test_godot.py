"""Godot games as envs: against a fake game, and the example on the real engine if there is one."""

import json
import os
import shutil
import socket
import sys
import threading

import helpers
import numpy as np
import pytest
from gymnasium import spaces
from learning import quick
from onnx_models import run, signature

import paceline as pl
from paceline.config.resolving import resolve
from paceline.core.rows import Status

FAKE = helpers.TESTS / "fake_godot.py"
POLICY = "shared_policy"
SIGN = spaces.Dict(sign=spaces.Box(-np.inf, np.inf, (1,)))
TURN_AND_PUSH = spaces.Dict([("turn", spaces.Discrete(3)), ("push", spaces.Box(-1, 1, (2,)))])


@pytest.fixture
def game(tmp_path):
    path = helpers.executable(tmp_path / "My Game", FAKE)
    return lambda *args, **settings: pl.GodotEnv(path, args=args, **settings)


def play(pool, rounds):
    seen = [pool.receive()[POLICY]]
    for _ in range(rounds):
        pool.send({POLICY: np.zeros(3, pool.description.specs[POLICY].action_dtype)})
        seen.append(pool.receive()[POLICY])
    return np.concatenate(seen)


@pytest.mark.slow
def test_two_policies_learn_and_are_exported_for_the_plugin(game, out, tmp_path):
    env = game("--policies", "agreeing", "contrary", "agreeing", "--log", tmp_path / "log")
    summary = pl.train(env, steps=4800, envs=2, out=out, progress=False, **quick("ppo")).summary
    steps = {name: x["steps"] for name, x in summary["policies"].items()}
    assert (summary["restarts"], steps) == (0, {"agreeing": 3200, "contrary": 1600})
    assert "info/steps" in helpers.records(out / "metrics.jsonl")[-1]
    log = helpers.records(tmp_path / "log")
    starts = [entry for entry in log if "pid" in entry]
    assert len({str(x["arguments"]) for x in starts}) == sum("closed" in x for x in log) == 2
    assert not any(helpers.is_running(entry["pid"]) for entry in starts)

    assert pl.evaluate(out, episodes=1).return_mean == 2  # The first episodes last 1, 2 and 3.
    for policy, turns in ("agreeing", [0, 2]), ("contrary", [2, 0]):
        path = pl.export(out, tmp_path / "a.onnx", policy=policy)
        output = run(path, sign=np.float32([[-1], [1]]), state_ins=np.ones(2, "f"))["output"]
        assert output[:, :3].argmax(axis=1).tolist() == turns


@pytest.mark.slow
def test_the_weights_do_not_depend_on_the_workers(game):
    runs = (helpers.train(game(), envs=2, workers=workers) for workers in (0, 2))
    assert len({run.summary["weights_sha256"] for run in runs}) == 1


@pytest.mark.parametrize("flags", [[], ["--old"]], ids=["new plugin", "old plugin"])
def test_images_choices_and_endings_arrive_as_the_game_means_them(game, flags):
    with helpers.pool_of(game("--camera", *flags)) as pool:
        rows, spec = play(pool, 2), pool.description.specs[POLICY]
    assert [key for key, _ in spec.actions.children] == ["turn", "push"]
    assert rows["obs.camera_2d"][0, :, 1, 2].tolist() == [30, 31, 32]  # Pixel 10 of 6 x 8.
    assert set(rows["obs.lane"]) == {2}
    own = rows[rows["agent"] == 1]
    assert own["status"].tolist() == [Status.FIRST, Status.MIDDLE, Status.TERMINATED, Status.FIRST]
    assert own["reward"][1:3, 0].tolist() == (own["obs.sign"][:2, 0] == -1).tolist()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "--headless --disable-render-loop --fixed-fps 60 --port="),
        ({"speedup": 8}, "--headless --disable-render-loop --speedup=8.0 --port="),
        ({"show_window": True, "action_repeat": 2}, "--action_repeat=2 --port="),
    ],
)
def test_the_settings_reach_the_command_line(game, tmp_path, settings, words):
    with helpers.pool_of(game("--log", tmp_path / "log", **settings)):
        assert " ".join(helpers.records(tmp_path / "log")[0]["arguments"]).startswith(words)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("crash", "crash", "The game exited with code 3"),
        ("quit", "crash", "The game quit by itself"),
        helpers.slow("1000", "hang", "no answer after 1 s"),
        ("null", "non_finite", "obs.sign[0] is nan"),
        ("nan", "non_finite", "obs.sign[0] is nan"),
    ],
)
def test_a_game_that_fails_is_named_and_play_goes_on(game, how, kind, words):
    with helpers.pool_of(
        game("--fault", how, 20, port=helpers.free_port()), step_timeout=1
    ) as pool:
        rows = play(pool, 21)
    assert (pool.events[0].facts["fault"], words in pool.events[0].message) == (kind, True)
    assert np.count_nonzero(rows["status"] == Status.LOST) >= 3
    assert np.isfinite(rows["obs.sign"]).all()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("huge", "2,147,483,648 bytes, and the limit is 256 MiB"),
        ("garbage", "not JSON"),
        ("type", "in place of a 'step' message"),
        ("agents", "an entry for each of its 3 agents"),
        ("key", "needs the key 'sign'"),
        ("size", "has 2 values, and get_obs_space declared 1"),
        ("vector", "separate x, y and z"),
        ("blank", "show_window=true"),
        ("reward", "The reward is 'a'"),
    ],
)
def test_a_bad_message_gets_its_cause(game, how, words):
    with (
        helpers.pool_of(game("--camera", "--fault", how, 1)) as pool,
        pytest.raises(pl.InputError, match=words),
    ):
        play(pool, 1)


@pytest.mark.slow
def test_the_editor_is_waited_for_and_may_pause_and_ends_the_run_by_stopping(out):
    port, editor = helpers.free_port(), [sys.executable, FAKE]

    def train_with(*fault, **options):
        def press_play():
            helpers.wait_until(lambda: logged() > before)
            threading.Event().wait(1.5)  # Longer than warn_after.
            helpers.run("--port", port, "--fault", *fault, program=editor)

        def logged():
            log = out / "output.log"
            return log.exists() and log.read_text().count("Press Play")

        before = logged()
        (person := threading.Thread(target=press_play)).start()
        limits = {"warn_after": 1, "step_timeout": 1, "resume": True}
        summary = helpers.train(pl.GodotEnv(port=port), out=out, **limits, **options).summary
        person.join(60)
        return summary["status"], summary["reason"], summary["restarts"]

    assert train_with("quit", 30, steps=10**6) == ("interrupted", "the Editor left play mode", 0)
    assert train_with(2, 10) == ("finished", None, 0)
    assert not [event for event in helpers.events(out, "slow") if event.get("env") == 0]


@pytest.mark.slow
def test_a_script_error_is_shown_once_and_fails_the_check(game, out, monkeypatch):
    error = "The game has a script error in set_action (res://a.gd:7): No such key."
    assert pl.check(game("--fault", "script", 1), steps=500).problems == [f"{error} Mend it."]
    helpers.train(game("--fault", "script", 1), steps=1024, out=out)
    log = (out / "output.log").read_text()
    assert (log.count("SCRIPT ERROR"), log.count(f"Warning: {error}")) == (1, 1)

    monkeypatch.setattr("paceline.envs.godot.connection._HINT_SECONDS", 3)
    with pytest.raises(pl.InputError, match=r"a\.gd:7.*It has not connected"):
        helpers.train(game("--fault", "parse", 0), workers=0)


def test_a_resume_keeps_the_arguments_that_still_apply(game):
    stored = resolve(game(action_repeat=2, port=7000), "sac", {}).to_config()

    def resumed(env=None, **given):
        return resolve(env, None, given, stored=stored)

    kept = {"args": [], "action_repeat": 2, "port": 7000}
    assert resumed(env_kwargs={"speedup": 3}).source.kwargs == kept | {"speedup": 3}
    assert resumed(game(action_repeat=4)).source.kwargs == kept | {"action_repeat": 4}
    assert resumed("godot:editor").source.kwargs == {}
    assert resumed(pace="realtime").settings.policy_lag == stored["policy_lag"] == 8
    assert resumed(policy_lag=3).settings.policy_lag == 3
    with pytest.raises(pl.InputError, match="policy_lag has no effect"):
        resumed(policy_lag=3, pace="serial")


def test_mistakes_get_their_fix(game, tmp_path, monkeypatch):
    (tmp_path / "project.godot").touch()
    monkeypatch.setenv("GODOT", "no-such-engine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for env, options, message in [
            ("godot:nowhere", {}, "no Godot build at .*nowhere"),
            (f"godot:{tmp_path}", {}, "the engine 'no-such-engine' was not found"),
            (f"godot:{tmp_path}/main.tscn", {}, "is a scene"),
            ("godot:editor", {"envs": 2}, "single env"),
            ("godot:editor", {"env_kwargs": {"speedup": 2}}, "speedup has no effect"),
            (game(), {"env_kwargs": {"speed_up": 2}}, "Did you mean 'speedup'"),
            (game(), {"env_params": {"mass": 2}}, "cannot receive env_params"),
            (game(port=taken.getsockname()[1]), {}, "Port .* is in use"),
        ]:
            with pytest.raises(pl.InputError, match=message):
                helpers.train(env, workers=0, **options)


@pytest.mark.parametrize("algo", [pl.PPO, pl.SAC])
def test_the_godot_form_has_the_plugins_columns(algo, tmp_path):
    agent, inputs = algo(hidden=[8]).build(SIGN, TURN_AND_PUSH), {"state_ins": np.ones(1, "f")}
    path = pl.export(agent, tmp_path / "a.onnx", form="godot")
    shapes = {name: shape for name, (_, shape) in signature(path).items()}
    assert shapes == {"sign": [0, 1], "state_ins": [0], "output": [0, 7], "state_outs": [0]}
    (output,) = run(path, sign=np.float32([[3]]), **inputs)["output"]
    action = agent.act({"sign": [3]}, deterministic=True)
    assert output[:3].argmax() == action["turn"]
    np.testing.assert_allclose(output[3:5], action["push"], atol=1e-6)

    agent = algo(hidden=[8]).build(SIGN["sign"], TURN_AND_PUSH["push"])
    path = pl.export(agent, tmp_path / "a.onnx", form="godot")
    assert run(path, obs=np.float32([[3]]), **inputs)["output"].shape == (1, 2)
    with pytest.raises(pl.InputError, match=r"has memory.*--form plain"):
        pl.export(algo(memory=4).build(SIGN, TURN_AND_PUSH), path, form="godot")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_demonstration_file_is_read_in_the_games_spaces(tmp_path, encoding):
    episodes = [
        [[[1], [2], [3]], [[2, 0.5, -2], [0.0, 0, 1]]],
        [[[4]], []],
        [[[5], [6]], [[1, 0, 0]]],
    ]
    (tmp_path / "demo.json").write_text(json.dumps(episodes, indent=2), encoding)
    with pytest.warns(UserWarning, match="are clipped"):
        read = pl.read_episodes(tmp_path, SIGN, TURN_AND_PUSH)
    assert read.rows["obs.sign"].ravel().tolist() == [1, 2, 3, 5, 6]
    assert read.rows["status"].tolist()[2:4] == [Status.TERMINATED, Status.FIRST]
    assert read.actions["discrete"].ravel().tolist() == [0, 2, 0, 0, 1]
    assert read.actions["continuous"][1:3].tolist() == [[0.5, -1], [0, 1]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[[[1], [2]], [[1, 0, 0]]]", "cut short"),
        ("[[[[1], [2]], []]]", "episode 1 should be"),
        ("[[[[1, 2], [2, 3]], [[1, 0, 0]]]]", "an observation is not a list of 1 numbers"),
        ("[[[[1], [2]], [[1, 0]]]]", "an action is not a list of 3 numbers"),
        ("[[[[1], [2]], [[0.5, 0, 1]]]]", "not a whole number"),
        ("[[[[1], [2]], [[3, 0, 1]]]]", "step 1 of episode 1: the action is outside"),
        ("[[[[1], [2]], [[1, 0, 1e99999]]]]", "the action is not finite"),
        ("[[[[1], [null]], [[1, 0, 0]]]]", "obs.sign is not finite"),
    ],
)
def test_a_bad_demonstration_file_gets_its_cause(tmp_path, text, words):
    (path := tmp_path / "demo.json").write_text(text)
    with pytest.raises(pl.InputError, match=words):
        pl.read_episodes(path, SIGN, TURN_AND_PUSH)
    with pytest.raises(pl.InputError, match="Give the game as the env"):
        pl.read_episodes(path)


@pytest.mark.slow
def test_offline_learning_from_a_file_without_rewards_gets_a_warning(game, tmp_path, out):
    (path := tmp_path / "demo.json").write_text("[[[[1], [2]], [[1, 0, 0]]]]")
    pl.train(game(), pl.IQL(hidden=[8]), demos=path, steps=8, out=out, progress=False)
    assert "Every reward in demos is zero" in (out / "output.log").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("GODOT"), reason="GODOT does not name the engine")
def test_the_example_is_learned_on_the_real_engine(tmp_path, out):
    project = shutil.copytree(helpers.TESTS.parent / "examples" / "godot", tmp_path / "game")
    summary = pl.train(f"godot:{project}", steps=40_000, out=out, progress=False).summary
    assert summary["restarts"] == 0
    assert pl.evaluate(out, episodes=2).return_mean > 0.7
