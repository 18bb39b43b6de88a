"""Settings as people type them."""

import contextlib

import helpers
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import paceline as pl
from paceline.config.resolving import resolve
from paceline.config.run_settings import RunSettings
from paceline.settings import text
from paceline.settings.yaml_format import to_yaml

CLEAN = "env: Acrobot-v1\nalgo: sac\nlr: 3e-4  # slow\nhidden:\n  - 32\nsteps: 1_000\n"


def from_file(tmp_path, content, **given):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(None, None, given, path)


@pytest.mark.parametrize(
    ("spelling", "steps"),
    [
        ("5.0e5", 500_000),
        ("1e6", 10**6),
        ("1_000_000", 10**6),
        ("'20000'", 20_000),
        ("1.5M", 1_500_000),
        ("100k", 10**5),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_numbers(tmp_path, spelling, steps):
    assert from_file(tmp_path, f"env: X\nsteps: {spelling}").settings.steps == steps
    assert RunSettings(**text.read_pairs([f"steps={spelling}"], "--set")).steps == steps


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [(90, 90), ("23h", 82_800), ("1h30m", 5400), ("0:01:05", 65), ("2.5 s", 2.5)],
)
def test_times(spelling, seconds):
    assert RunSettings(max_time=spelling).max_time == seconds


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("slow", "très lent").encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("sac", "\u201cSAC\u201d"),
        "---\n" + CLEAN.rstrip(),
    ],
    ids=range(11),
)
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, content):
    assert from_file(tmp_path, content).to_config() == from_file(tmp_path, CLEAN).to_config()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("\tlr: 0.1", r"yaml:3: .*tab.*spaces"),
        ("seed: 2", r"yaml:3: duplicate key 'seed', first set on line 2"),
        ("gama: 0.9", r"yaml:3: PPO has no setting 'gama'. Did you mean 'gamma'"),
        ("learning_rate: 0.1", r"yaml:3: .*Did you mean 'lr'"),
        (
            "tau: 0.1",
            r"yaml:3: 'tau' belongs to DQN, SimpleQ, SAC, TD3, DreamerV3, IQL. PPO has no setting",
        ),
        ("steps: 1000.5", r"yaml:3: steps should be a whole number, not 1000.5"),
        ("steps: true", r"yaml:3: steps should be a number"),
        ("gamma: 1.5", r"yaml:3: gamma should be less than or equal to 1, not 1.5"),
        ("lr: -1", r"yaml:3: lr should be greater than or equal to 0, not -1"),
        ("lr: .nan", r"yaml:3: lr should be a finite number"),
        ("lr: 0,001", r"yaml:3: lr should be a number without commas"),
        ("lr: {start: 1, ned: 0}", r"yaml:3: lr: .*Did you mean 'end'"),
        ("lr: {grid_search: [0.1, 0.2]}", r"yaml:3: lr is a search range.*sweep"),
        ("hidden: 64", r"yaml:3: hidden should be a list of layer widths"),
        ("pace: fast", r"yaml:3: pace should be 'exact', 'realtime' or 'serial'"),
        ("algo: QR-DQN", "Use dqn with quantiles=25"),
        ("algo: pop", r"yaml:3: There is no algorithm 'pop'"),
        ("eval_episodes: 3", r"yaml:3: eval_episodes has no effect without eval_every"),
        ("batch_size: 64\nrollout_steps: 32", r"yaml:3: batch_size \(64\) is larger than"),
        ("version: 99", "Upgrade Paceline"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(pl.InputError, match=message):
        from_file(tmp_path, f"env: X\nseed: 1\n{line}\n")


@pytest.mark.parametrize(
    "content",
    [
        "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)),
        "a: &a [*a]",
        "a: " + "[" * 600,
        "#" * (text.MAX_FILE_BYTES + 1),
        "a: !!python/object/apply:os.getcwd []",
    ],
    ids=["aliases", "cycle", "deep", "large", "code"],
)
def test_files_past_the_limits_are_refused(tmp_path, content):
    with pytest.raises(pl.InputError, match=r"not a settings file|too deeply|constructor"):
        from_file(tmp_path, content)


@given(st.integers(0, len(CLEAN)), st.binary(max_size=6))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, at, junk):
    content = CLEAN.encode()[:at] + junk + CLEAN.encode()[at:]
    with contextlib.suppress(pl.InputError):
        assert from_file(tmp_path_factory.getbasetemp(), content).settings.steps >= 1


def test_pairs_keep_free_text_as_it_is():
    pairs = ["a=x: y # z", "b=[1, 2]", "c=false", "d=1e-3", "e=2024-01-02", "f=", "g=a=b", "h=None"]
    values = text.read_pairs(pairs, "--env-arg")
    assert list(values.values()) == [
        "x: y # z",
        [1, 2],
        False,
        0.001,
        "2024-01-02",
        "",
        "a=b",
        None,
    ]


def test_explicit_settings_beat_the_file_which_beats_the_preset(tmp_path):
    config = from_file(tmp_path, "env: CartPole-v1\nalgo: dqn\nn_step: 7\ngamma: 0.5", gamma=0.6)
    assert (config.algorithm.n_step, config.algorithm.gamma) == (7, 0.6)
    assert "steps" in config.from_preset
    assert not {"n_step", "gamma"} & set(config.from_preset)
    assert not resolve("CartPole-v1", "dqn", {"preset": False}).from_preset


def test_a_value_equal_to_the_default_still_beats_the_preset():
    default = pl.PPO().gamma
    assert resolve("Pendulum-v1", pl.PPO(), {}).algorithm.gamma != default
    assert resolve("Pendulum-v1", pl.PPO(gamma=default), {}).algorithm.gamma == default


def test_defaults_give_way_to_a_chosen_batch_or_rollout():
    assert pl.PPO(rollout_steps=16).resolved(100).batch_size == 16
    assert pl.PPO(batch_size=4096).resolved(100).rollout_steps == 4096


def test_schedules_resolve_to_absolute_steps():
    dqn = pl.DQN(lr={"start": 1, "end": 0}, epsilon=pl.Schedule(start=1, end=0.2, fraction=0.5))
    resolved = dqn.resolved(2**34)
    assert resolved.epsilon.steps == 2**33
    assert resolved.live_values(2**32)["lr"] == pytest.approx(0.75)
    assert resolved.live_values(2**32)["epsilon"] == pytest.approx(0.6)
    assert resolved.resolved(10) == resolved
    with pytest.raises(pl.InputError, match="no step limit"):
        dqn.resolved(None)


def test_env_arguments_keep_their_types_through_a_config_file(tmp_path):
    kwargs = text.read_pairs(["shape=(3, 3)", "map={a:1,b:2}", "uniform=true"], "--env-arg")
    assert kwargs == {"shape": (3, 3), "map": {"a": 1, "b": 2}, "uniform": True}
    kwargs["file"] = tmp_path
    stored = to_yaml(resolve("X", None, {"env_kwargs": kwargs}).to_config())
    assert from_file(tmp_path, stored).source.kwargs == kwargs


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: text.read_pairs(["slippery=no"], "--env-arg"), "write true or false"),
        (lambda: RunSettings(steps="100.000"), "without dots"),
        (lambda: pl.DQN(n_steps=3), "Did you mean 'n_step'"),
        (lambda: pl.TD3(noise_std=1), "Did you mean 'action_noise'"),
        (lambda: pl.IQL(temperature=1), "Did you mean 'advantage_scale'"),
        (lambda: pl.SAC(quantiles=3, dropped_quantiles=0.05), "less than one quantile"),
        (lambda: pl.PPO(learning_rat=1), "Did you mean 'lr'"),
        (lambda: pl.PPO(seed=1), "Pass it to train"),
        (lambda: pl.SAC(target_entropy=1), "less than 0.69"),
        (lambda: pl.PPO().edited({"epochs": 2}, 0, None), "These can: lr, gamma"),
    ],
)
def test_more_mistakes_get_their_fix(attempt, message):
    with pytest.raises(pl.InputError, match=message):
        attempt()


def test_a_schedule_that_is_set_in_mid_run_begins_there():
    edited = pl.PPO().resolved(10).edited({"lr": {"start": 1, "end": 0, "steps": 100}}, 500, None)
    assert edited.live_values(525)["lr"] == 0.75


def test_a_longer_rerun_is_told_that_its_schedule_is_not(tmp_path):
    stored = to_yaml(resolve("X", None, {"steps": 100}).to_config())
    assert not from_file(tmp_path, stored).warnings
    assert "lr keeps its length of 100" in from_file(tmp_path, stored, steps=900).warnings[0]


def test_a_device_is_taken_or_refused_with_the_way_to_get_one(out):
    assert helpers.train(toys.Match, device="CPU").summary["status"] == "finished"
    with pytest.raises(pl.InputError, match=r"device is gpu:99, but .*(jax\[cuda12\]|the last)"):
        helpers.train(toys.Match, device="cuda:99", out=out)
    with pytest.raises(pl.InputError, match="should be auto, cpu, gpu"):
        helpers.train(toys.Match, device="mps")
    assert not out.exists()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("unity:editor", {"teams": [["a"], ["b"]]}, "its own teams"),
        ("X", {"policies": {"a": {"demos": "d", "gail": 1}, "b": {"demos": "e"}}}, "b's demos"),
        ("X", {"policies": {"a": {"demos": "d", "frozen": True}}}, "for a frozen policy"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(env, settings, message):
    with pytest.raises(pl.InputError, match=message):
        resolve(env, None, settings)


def test_an_unknown_setting_lists_only_the_near_ones():
    with pytest.raises(pl.InputError, match=r"nearest are .*gae_lambda") as raised:
        pl.train("CartPole-v1", use_gae_for_advantages=True)
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize(("word", "flag"), [("yes", True), ("On", True), ("no", False)])
def test_a_setting_that_may_be_a_flag_reads_the_same_words_as_a_flag(word, flag):
    sac = pl.SAC(normalize=word, clip_rewards=word, critic_state=word)
    assert sac.normalize is sac.clip_rewards is sac.critic_state is flag
