"""Self-play, env parameters and lessons."""

import games
import helpers
import numpy as np
import pytest
import toys
from learning import quick, train

import paceline as pl
from paceline.settings.samplers import Sampler
from paceline.training.scheduling.self_play import elo_change

SELF_PLAY = {"save_steps": 256, "swap_steps": 256, "team_change": 512, "window": 3}
LESSONS = [
    {"value": 1, "reward": 1, "episodes": 100},
    {"value": 2, "reward": 2, "progress": 0.5, "name": "middle"},
    {"value": 3, "reward": 99},
    {"value": 4},
]


def self_play_of(trainer):
    return trainer._run.training.parts.scheduler.self_play


def test_elo_moves_by_how_surprising_a_result_is():
    assert elo_change(1200, 1200, 1) == 2
    assert elo_change(1600, 1200, 0.5) == pytest.approx(4 * (0.5 - 10 / 11))


@pytest.mark.slow
def test_symmetric_self_play_finds_the_best_move_and_outrates_its_past(out):
    self_play = SELF_PLAY | {"window": 20, "latest_share": 0.2}
    result = train(games.Duel, steps=4096, self_play=self_play, out=out, **quick("ppo"))
    assert [result.agent.act([side, 0], deterministic=True) for side in (0, 1)] == [4, 4]
    assert result.summary["episodes"] == 4096  # The opponents' own are not counted.
    assert helpers.records(out / "metrics.jsonl")[-1]["elo"] > 1250
    assert result.summary["best"]["judged_by"] == "elo"


@pytest.mark.slow
def test_asymmetric_teams_take_turns_to_learn():
    options = {"env_kwargs": {"is_symmetric": False}, "report_every": 512, "progress": False}
    with pl.Trainer(
        games.Duel, steps=4096, self_play=SELF_PLAY, **options, **quick("ppo")
    ) as trainer:
        reports = [report.metrics for report in trainer]
    assert [(x["red/steps"] // 400, x["blue/steps"] // 400) for x in reports[:2]] == [
        (1, 0),
        (1, 1),
    ]
    assert reports[-1]["red/elo"] > 1250 > 1150 > reports[-1]["blue/elo"]
    assert trainer.agents["red"].act([0, 0], deterministic=True) == 4


@pytest.mark.slow
def test_opponents_play_with_the_weights_that_were_saved():
    moves = []

    class Watched(games.Duel):
        def play(self, actions):
            moves.append(actions)
            return super().play(actions)

    self_play = {"save_steps": 10**6, "team_change": 10**6, "latest_share": 0}
    train(Watched, steps=3000, self_play=self_play, workers=0, **quick("ppo"))
    learner, opponent = np.array([list(actions.values()) for actions in moves[-500:]]).T
    assert learner.mean() > 3.8
    assert opponent.mean() == pytest.approx(2, abs=0.2)


@pytest.mark.slow
def test_self_play_repeats_and_survives_a_resume(out):
    options = {"self_play": SELF_PLAY, "envs": 4, "progress": False, **helpers.SMALL["ppo"]}
    with pl.Trainer(games.Duel, steps=1536, out=out, workers=3, **options) as first:
        list(first)
    again = pl.train(games.Duel, steps=1536, workers=0, **options).summary
    assert again["policies"] == first.summary["policies"]

    with pl.Trainer(out=out, resume=True, steps=2048, progress=False) as second:
        before, after = (self_play_of(x).to_archive() for x in (first, second))
        assert before.header == after.header
        assert [step for step, _ in after.header["windows"]["player"]] == [1024, 1280, 1536]
        assert all(np.array_equal(x, after.arrays[name]) for name, x in before.arrays.items())
        list(second)


@pytest.mark.slow
def test_lessons_follow_reward_and_progress_and_survive_crashes_and_a_resume(out):
    params = {"level": {"lessons": LESSONS}, "wind": {"uniform": [4, 6]}, "name": "calm"}
    options = {"env_params": params, "out": out, "report_every": 64, "envs": 4}
    helpers.train(toys.Parametric, steps=1280, env_kwargs={"crashes_at": 2}, **options)
    moves = [(event["lesson"], event["steps"] // 64) for event in helpers.events(out, "lesson")]
    assert moves == [(2, 2), (3, 10)]
    assert helpers.summary(out)["restarts"] > 0

    pl.train(out=out, resume=True, steps=1536, progress=False)
    records = helpers.records(out / "metrics.jsonl")
    levels = [record["info/level"] for record in records]
    assert (levels[:3], set(levels[4:11]), set(levels[12:])) == ([1, 1, 1], {2}, {3})
    assert records[-1]["lesson/level"] == 3
    assert np.mean([record["info/wind"] for record in records]) == pytest.approx(5, abs=0.05)
    assert pl.evaluate(out).return_mean == 4
    assert pl.evaluate(out, env_params={"level": 7}).return_mean == 7


@pytest.mark.slow
def test_samples_follow_the_seed_and_not_the_workers():
    options = {"env_params": {"level": {"gaussian": [0, 1]}}, "envs": 4}
    means = [
        helpers.train(toys.Parametric, workers=workers, seed=seed, **options).summary["return_mean"]
        for workers, seed in [(0, 0), (3, 0), (0, 1)]
    ]
    assert means[0] == means[1] != means[2]


@pytest.mark.slow
def test_a_pettingzoo_env_gets_options_and_the_command_takes_dotted_keys(out):
    sets = ["env_params.size={choice: [3]}", "self_play.window=2", "policies.red.lr=0.5"]
    flags = [word for pair in sets for word in ("--set", pair)]
    env = ["games:Duel", "--env-arg", "is_symmetric=false", "--steps", 128, "--out", out]
    done = helpers.run("train", *env, *flags, *helpers.SMALL_FLAGS)
    assert done.returncode == 0, done.stderr
    assert [pl.load(out, policy=name).algorithm.lr == 0.5 for name in ("red", "blue")] == [1, 0]
    again = pl.train(config=out / "config.yaml", progress=False).summary
    assert again["weights_sha256"] == helpers.summary(out)["weights_sha256"]

    class Demanding(games.Duel):
        def begin(self):
            assert self.options == {"size": 3}
            super().begin()

    assert helpers.train(Demanding, workers=0, env_params={"size": 3}).summary["restarts"] == 0


def test_ranges_are_drawn_in_proportion_to_their_lengths():
    sampler, rng = Sampler.read({"ranges": [[0, 1], ["1e1", 13]]}), np.random.default_rng(0)
    draws = np.array([sampler.draw(rng) for _ in range(2000)])
    assert not ((draws > 1) & (draws < 10)).any()
    assert (draws >= 10).mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"unifrom": [0, 1]}, "level: .*Did you mean 'uniform'"),
        ({"uniform": [2, 1]}, r"should be \{uniform: \[low, high\]\}"),
        ({"lessons": [1, 2]}, "lesson 1: give it a reward or a progress"),
        ({"lessons": [{"value": 1, "reward": 1}]}, "last one never ends"),
        ({"lessons": [{"value": 1, "rewrd": 1}, 2]}, "Did you mean 'reward'"),
        ({"lessons": [{"value": 1, "reward": 1, "policy": "red"}, 2]}, "no policy 'red'"),
    ],
    ids=str,
)
def test_a_wrong_parameter_gets_its_fix(value, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(toys.Parametric, workers=0, env_params={"level": value})


def test_an_env_that_takes_no_options_is_told_so():
    with pytest.raises(pl.InputError, match="reset takes no options"):
        helpers.train(toys.OldApi, workers=0, env_params={"level": 1})


@pytest.mark.slow
def test_episodes_of_an_earlier_lesson_do_not_pass_a_later_one(out):
    class Long(games.Signs):
        length = 30

        def play(self, actions):
            return dict.fromkeys(actions, float(self.options["level"] == 1)), ()

    lessons = [{"value": level, "reward": 1, "episodes": 3} for level in (1, 2)]
    helpers.train(
        Long, steps=1500, envs=2, env_params={"level": {"lessons": [*lessons, 3]}}, out=out
    )
    assert [event["lesson"] for event in helpers.events(out, "lesson")] == [2]


@pytest.mark.slow
def test_long_episodes_in_step_starve_no_team():
    class Long(games.Duel):
        length = 64

    options = {"self_play": {"team_change": 128}, "env_kwargs": {"is_symmetric": False}, "envs": 4}
    policies = helpers.train(Long, steps=3072, **options).summary["policies"]
    assert min(policies["red"]["steps"], policies["blue"]["steps"]) >= 1024
