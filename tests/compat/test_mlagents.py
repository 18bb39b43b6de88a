"""`paceline mlagents`: trainer files, flags and results."""

import re
import signal
import subprocess

import helpers
import pytest
from helpers import free_port
from onnx_models import signature
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import paceline as pl
from paceline.actors.episodes import Episode
from paceline.cli import mlagents_flags
from paceline.compat.mlagents import request
from paceline.config.resolving import resolve
from paceline.training.scheduling.curriculum import Curriculum

SMALL = """
behaviors:
  My Agent:
    hyperparameters: {batch_size: 32, buffer_size: 64, learning_rate: 1e-3}
    network_settings: {hidden_units: 16, num_layers: 1, vis_encode_type: match3}
    summary_freq: 128
    max_steps: %d
checkpoint_settings: {force: true}
"""


def read(tmp_path, text, *words):
    (tmp_path / "a.yaml").write_text(text)
    return request.read(*mlagents_flags.parse([str(tmp_path / "a.yaml"), *words])[:2])


def policies_in(asked):
    return {k: x.algorithm for k, x in resolve(asked.game, None, asked.settings).policies.items()}


def test_defaults_and_meanings_are_ml_agents(tmp_path):
    text = """
default_settings:
  max_steps: 5e5
  network_settings: {hidden_units: 32}
  hyperparameters: {batch_size: 100, beta: 0.1}
behaviors:
  A:
    hyperparameters: {learning_rate_schedule: constant, epsilon_schedule: linear}
    network_settings: {memory: {sequence_length: 16, memory_size: 64}, vis_encode_type: nature_cnn}
  B:
    trainer_type: sac
    hyperparameters: {steps_per_update: 20, buffer_init_steps: 1_000, init_entcoef: 0.5}
    reward_signals: {extrinsic: {gamma: 0.9, strength: 2}}
"""
    a, b = policies_in(read(tmp_path, text)).values()
    assert (a.rollout_steps, a.epochs, a.batch_size, a.hidden) == (10_240, 3, 96, (32, 32))
    assert (a.lr, a.entropy_coef, a.memory, a.cnn, a.normalize) == (3e-4, 0.1, 32, "nature", False)
    assert a.clip == pl.Schedule(start=0.2, end=0.1, steps=500_000)
    assert (b.updates_per_step, b.warmup_steps, b.batch_size, b.gamma) == (0.05, 1000, 100, 0.9)
    assert (b.initial_temperature, b.extrinsic, b.lr, b.replay_size) == (0.5, 2, 3e-4, 50_000)


def test_no_layers_means_one_and_only_the_flag_moves_the_editors_port(tmp_path):
    text = "behaviors: {A: {network_settings: {num_layers: 0}}}\nenv_settings: {base_port: 6000}"
    assert policies_in(asked := read(tmp_path, text))["A"].hidden == (128,)
    assert (asked.game.port, read(tmp_path, text, "--base-port=5010").game.port) == (None, 5010)


def test_an_off_policy_game_has_a_longer_lag(tmp_path):
    asked = read(tmp_path, "behaviors: {A: {trainer_type: sac}}", "--seed=0")
    stored = resolve(asked.game, None, asked.settings).to_config()
    assert stored["policy_lag"] == 8
    assert resolve(asked.game, "ppo", {}).settings.policy_lag == 1


def test_a_lesson_goes_by_the_agents_own_reward_which_must_exceed_the_threshold(tmp_path):
    text = """
environment_parameters:
  wall:
    curriculum:
    - {value: 1, completion_criteria: {behavior: A, threshold: 1}}
    - {value: 2}
"""
    asked = read(tmp_path, text)
    lessons = resolve(asked.game, None, asked.settings).settings.env_params
    curriculum, reached = Curriculum(lessons, lambda event: None), []
    for total, of_group in (5, 4.5), (1, 0), (0.5, -1):
        episode = Episode(total, 1, of_group, first_step=1, policy="A")
        curriculum.observe([episode], curriculum.samplers, range(2), lambda policy: 0)
        reached.append(curriculum.metrics()["lesson/wall"])
    assert reached == [1, 1, 2]


def test_reward_signals_and_cloning_are_translated(tmp_path):
    text = """
behaviors:
  A:
    trainer_type: sac
    hyperparameters: {steps_per_update: 10, reward_signal_steps_per_update: 40}
    behavioral_cloning: {demo_path: a.demo, steps: 500, strength: 0.5, num_epoch: 3}
    reward_signals:
      gail: {demo_path: a.demo, strength: 0.1, gamma: 0.9, use_vail: true, encoding_size: 32}
  B:
    reward_signals: {extrinsic: {}, rnd: {network_settings: {num_layers: 3}}, curiosity: {}}
"""
    a, b = policies_in(asked := read(tmp_path, text)).values()
    assert (a.extrinsic, a.gail, a.gail_gamma, a.gail_hidden) == (0, 0.1, 0.9, (32, 32))
    assert (a.gail_actions, a.gail_bottleneck, a.signal_updates) == (False, True, 0.25)
    assert a.cloning == pl.Schedule(start=0.5, end=0, steps=500)
    assert (b.reward_models, b.rnd_lr, b.rnd_hidden) == (("curiosity", "rnd"), 1e-4, (128,) * 3)
    assert asked.settings["policies"]["A"]["demos"] == ["a.demo"]
    assert ["orders of magnitude" in note for note in asked.notes] == [True]


def test_a_file_with_reward_signals_can_be_resumed(tmp_path):
    text = "behaviors: {A: {reward_signals: {rnd: {gamma: 0.5}}}}"
    asked = read(tmp_path, text, "--seed=0")
    stored = resolve(asked.game, None, asked.settings).to_config()
    del asked.settings["policies"]["A"]["rnd"]  # On a resume, live settings become edits.
    assert resolve(asked.game, None, asked.settings, stored=stored).to_config() == stored


def test_self_play_and_curricula_are_translated(tmp_path):
    text = """
behaviors:
  A: {trainer_type: poca, self_play: {save_steps: 10, play_against_latest_model_ratio: 0.25}}
environment_parameters:
  mass: 2
  wall:
    curriculum:
    - Lesson0:
        value: {sampler_type: multirangeuniform, sampler_parameters: {intervals: [[0, 1], [2, 3]]}}
        completion_criteria: {behavior: A, measure: progress, threshold: 0.1, min_lesson_length: 5}
    - {name: last, value: {sampler_type: gaussian, sampler_parameters: {st_dev: 3}}}
"""
    asked = read(tmp_path, text)
    config = resolve(asked.game, None, asked.settings).to_config()
    assert (config["self_play"]["team_change"], config["self_play"]["latest_share"]) == (50, 0.25)
    first = {"value": {"ranges": [[0, 1], [2, 3]]}, "name": "Lesson0", "episodes": 5}
    lessons = [
        first | {"policy": "A", "progress": 0.1},
        {"value": {"gaussian": [1, 3]}, "name": "last"},
    ]
    assert config["env_params"] == {"mass": 2, "wall": {"lessons": lessons}}


def test_flags_beat_the_file_and_ignored_keys_are_reported_once(tmp_path):
    text = """
behaviors: {A: {threaded: true, time_horizon: 3}, B: {threaded: false}}
checkpoint_settings: {force: true, run_id: 7}
engine_settings: {time_scale: 5, width: 10}
"""
    flags = "--resume --time-scale=2 --torch-device cpu --env game --env-args --resume -x 1"
    asked = read(tmp_path, text, *flags.split())
    assert (asked.resume, asked.force, asked.out.as_posix()) == (True, False, "results/7")
    assert (asked.game.time_scale, asked.game.width, asked.game.port) == (2, 10, 5005)
    assert asked.game.args == ("--resume", "-x", "1")
    assert [note.split()[0] for note in asked.notes] == [
        "device",
        "threaded",
        "time_horizon",
        "force",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("behaviors:\n  A:\n    hyperparameters:\n      bata: 1", r"yaml:4: .*Did you mean 'beta'"),
        ("behaviors:\n  A:\n    max_steps: 1.5", r"yaml:3: max_steps should be a whole number"),
        ("default_settings:\n  max_steps: x\nbehaviors:\n  A:", r"yaml:2: max_steps should be"),
        ("behaviors:\n  A:\n    hyperparameters: {tau: 1}", r"yaml:3: .*no setting 'tau'"),
        ("behaviors:\n  A:\n    hyperparameters: {buffer_size: 8}", r"yaml:3: batch_size is over"),
        ("behaviors:\n  A:\n  max_steps: 5", r"yaml:3: indent max_steps further"),
        ("checkpoint_settings: {run_id: ''}", "names no folder"),
        ("behaviors: [A]", r"yaml:1: behaviors should hold"),
        ("behaviours:\n  A:", r"yaml:1: .*Did you mean 'behaviors'"),
        ("default:\n  trainer: ppo", r"yaml:1: .*flat layout.*trainer_type"),
        ("curriculum: {}", r"yaml:1: curriculum is outdated.*environment_parameters"),
        ("behaviors:\n  A:\n    init_path: a/checkpoint.pt", r"yaml:3: .*PyTorch"),
        (
            "behaviors:\n  A:\n    reward_signals: {extrinsic: {strength: 0}}",
            r"yaml:3: .*nothing to",
        ),
        (
            "environment_parameters:\n  a:\n    curriculum:\n    - value: 1\n    - value: 2",
            "yaml:4:",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(pl.InputError, match=message):
        read(tmp_path, text)


@pytest.mark.slow
def test_a_whole_life_of_training_resuming_and_playing(tmp_path, build):
    def learn(steps, *words):
        (tmp_path / "a.yaml").write_text(SMALL % steps)
        game = ["--env", build, "--base-port", free_port(), "--env-args", "--rich"]
        return helpers.run("mlagents", "a.yaml", *words, *game, cwd=tmp_path)

    done, results = learn(256, "--run-id", "one", "--set", "epochs=1"), tmp_path / "results" / "one"
    assert done.returncode == 0, done.stderr
    metrics = r"Time Elapsed: \d+\.\d{3} s\. Mean Reward: [\d.]+\. Std of Reward: [\d.]+\."
    assert re.search(rf"^\[INFO\] My Agent\. Step: 256\. {metrics} Training\.$", done.stdout, re.M)
    assert helpers.summary(results)["updates"] == 8
    inputs = signature(results / "My Agent.onnx")
    assert [inputs[f"obs_{n}"][1] for n in range(3)] == [[0, 2], [0, 2, 6, 8], [0, 3, 2]]
    tags = EventAccumulator(str(results / "My Agent")).Reload()
    assert [event.step for event in tags.Scalars("Environment/Cumulative Reward")] == [128, 256]
    assert {"Losses/Value Loss", "Policy/Beta", "Ticks"} <= set(tags.Tags()["scalars"])

    done = learn(512, "--run-id", "one", "--resume")
    assert (done.returncode, "cannot change epochs" in done.stderr) == (2, True)
    sets = "--set epochs=1 --set env_params.wind=2 --pace serial".split()  # noqa: SIM905
    done = learn(512, "--run-id", "one", "--resume", *sets)
    assert "Resuming from step 258" in done.stdout, done.stderr
    assert helpers.summary(results)["steps"] in range(512, 515)
    assert helpers.records(results / "metrics.jsonl")[-1]["lr"] == pytest.approx(1e-3 / 8, rel=0.05)

    before = (results / "summary.json").read_text()
    done = learn(256, "--initialize-from", "one", "--inference")
    assert done.stdout.count("Not Training.") == 2, done.stderr
    assert (results / "summary.json").read_text() == before
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["one"]


@pytest.mark.slow
def test_ctrl_c_leaves_a_model_and_an_unlisted_behavior_is_refused(tmp_path, build):
    (tmp_path / "a.yaml").write_text(SMALL % 10**8)
    words = ["mlagents", "a.yaml", "--env", build, "--base-port", free_port()]
    results = tmp_path / "results" / "ppo"
    with helpers.started(*words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "Step: " in line)
        helpers.send_signal(process, signal.SIGINT)
        assert process.wait(60) == 130
    assert "continuous_actions" in signature(results / "My Agent.onnx")

    (tmp_path / "a.yaml").write_text((SMALL % 64).replace("My Agent", "MyAgent"))
    done = helpers.run(*words, cwd=tmp_path)
    assert (done.returncode, helpers.summary(results)["status"]) == (2, "interrupted")
    assert "The game has the behavior 'My Agent', and the file lists MyAgent" in done.stderr
