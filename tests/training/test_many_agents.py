"""PettingZoo envs, several policies, and POCA."""

import json

import games
import helpers
import jax
import numpy as np
import pytest
import toys
from helpers import no_compiling
from learning import learn, quick, score, train
from pettingzoo.classic.tictactoe import tictactoe

import paceline as pl
from paceline.algos.poca import _group_rewards
from paceline.algos.shared.groups import group_members, group_reward_sums
from paceline.core.rows import Segment, Status
from paceline.core.specs import Spec
from paceline.display import units
from paceline.replay.storage import StepOrigins

SMALL_MIX = {"cat": pl.PPO(**helpers.SMALL["ppo"]), "dog": pl.SAC(**helpers.SMALL["sac"])}


@pytest.mark.slow
def test_agents_with_the_same_spaces_share_a_policy():
    result = train(games.Signs, steps=9600, **quick("ppo"))
    assert [(k, x["steps"]) for k, x in result.summary["policies"].items()] == [
        ("cat", 6400),
        ("dog", 3200),
    ]
    assert [x.return_mean for x in pl.evaluate(result).policies.values()] == [5, 5]
    with pytest.raises(pl.InputError, match=r"cat, dog. Use agents\[NAME\]"):
        _ = result.agent


@pytest.mark.slow
def test_each_policy_has_its_own_algorithm_metrics_and_checkpoints(out):
    policies = {
        "cat_0": {"algo": "dqn", **quick("dqn")},
        "second": {"agents": "cat_1", "algo": "ppo", **quick("ppo")},
        "dog": pl.SAC(**quick("sac")),
    }
    result = train(games.Signs, policies=policies, steps=6144, eval_every=3000, out=out)
    figures = result.summary["policies"]
    assert [x["updates"] for x in figures.values()] == [(2048 - 200) // 2, 2048 * 10 // 64, 1848]
    evaluation = json.loads(helpers.run("evaluate", out, "--json").stdout)
    assert [x["return_mean"] for x in evaluation["policies"].values()] == [5, 5, 5]

    records = helpers.records(out / "metrics.jsonl")
    report, evaluated = [x for x in records if "updates" in x][-1], records[-1]
    assert {"cat_0/epsilon", "second/return_mean", "dog/loss", "return_mean"} <= report.keys()
    assert report["dog/lr"] < 7e-4  # Schedules follow the run, not a policy's third of it.
    assert evaluated["eval/second/return_mean"] == 5
    assert pl.load(out, policy="dog").weights_sha256() == figures["dog"]["weights_sha256"]
    assert pl.load(out, "best", policy="cat_0").act([1, 0], deterministic=True) == 1
    with pytest.raises(pl.InputError, match="Choose its policy: cat_0, second, dog"):
        pl.load(out)


@pytest.mark.slow
@pytest.mark.parametrize("pace", ["exact", "serial"])
def test_several_policies_repeat_on_any_number_of_workers(pace):
    options = {"steps": 900, "pace": pace, "env_kwargs": {"jitter": 1e-3}}
    summaries = [train(games.Signs, SMALL_MIX, workers=n, **options).summary for n in (0, 3)]
    assert summaries[0]["weights_sha256"] == summaries[1]["weights_sha256"]
    assert summaries[0]["updates"] > 250


@pytest.mark.slow
def test_a_long_update_is_spread_between_another_policys_short_ones():
    long = pl.PPO(hidden=[16], rollout_steps=1024, batch_size=32, epochs=16)
    options = {"steps": 3072, "report_every": 192, "envs": 4, "progress": False}
    counts = [
        x.metrics["cat/updates"]
        for x in pl.Trainer(games.Signs, {**SMALL_MIX, "cat": long}, **options)
    ]
    assert counts[7] <= counts[8] == counts[10] == 256 < counts[-2] == 512
    assert counts[-1] == 1024


@pytest.mark.slow
def test_edits_reach_the_right_policies_and_survive_a_resume(out):
    options = {"steps": 600, "envs": 4, "out": out, "progress": False}
    with pl.Trainer(games.Signs, SMALL_MIX, **options) as trainer:
        trainer.set(lr=0.25, clip=0.1, **{"dog.lr": 0.125})
        with pytest.raises(pl.InputError, match="No policy 'cow'"):
            trainer.set(**{"cow.lr": 1})
        list(trainer)
    assert helpers.run("set", out, "cat.lr=0.0625", "tau=0.5").returncode == 0
    assert helpers.run("set", out, "cat.tau=0.5").returncode == 2
    with pytest.raises(pl.InputError, match="cannot change hidden"):
        pl.train(games.Signs, {"dog": pl.SAC(hidden=[3])}, out=out, resume=True)
    cat, dog = pl.train(
        games.Signs, SMALL_MIX, resume=True, **options | {"steps": 900}
    ).agents.values()
    assert (cat.algorithm.lr, cat.algorithm.clip) == (0.0625, 0.1)
    assert (dog.algorithm.lr, dog.algorithm.tau) == (0.125, 0.5)
    assert dog.updates == dog.steps - 64  # Its replay came back, so there was no second warm-up.


def test_a_frozen_policy_plays_but_neither_learns_nor_counts(out, tmp_path):
    first = train(games.Signs, SMALL_MIX, steps=600, out=tmp_path / "first")
    for number, source in enumerate(
        [{"frozen": tmp_path / "first", "from_policy": "dog"}, first.agents["dog"]]
    ):
        policies = {"dog": source}
        options = {"policies": policies, "out": out / str(number), **helpers.SMALL["ppo"]}
        train(games.Signs, steps=128, **options)
        summary = train(games.Signs, steps=256, resume=True, **options).summary
        dog = summary["policies"]["dog"]
        assert dog["weights_sha256"] == first.agents["dog"].weights_sha256()
        assert (summary["steps"], summary["policies"]["cat"]["steps"]) == (256, 256)
        assert dog["episodes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "poca", "dqn"])
def test_agents_come_and_go_and_wait_their_turn_with_no_compiling(algo):
    episodes = []
    callback = type("Notes", (), {"on_episode": staticmethod(episodes.append)})
    small = helpers.SMALL["dqn" if algo == "dqn" else "ppo"]
    options = {"steps": 1500, "max_agents": 7, "callbacks": callback, "envs": 2, **small}
    with pl.Trainer(games.Visitors, algo, progress=False, **options) as trainer:
        jax.config.update("jax_log_compiles", True)
        try:
            with no_compiling():
                list(trainer)
        finally:
            jax.config.update("jax_log_compiles", False)
        seats = trainer._run.context.counters.policy_episodes["visitor"].running
    assert (trainer.summary["restarts"], len(episodes) > 400) == (0, True)
    assert {(episode.length, episode.total_reward) for episode in episodes} == {(3, 6)}
    assert len(seats) <= 2 * 7


@pytest.mark.slow
def test_turn_based_play_credits_each_player_with_its_own_result():
    episodes = []
    callback = type("Notes", (), {"on_episode": staticmethod(episodes.append)})
    summary = helpers.train(tictactoe.env, steps=2000, envs=1, callbacks=callback).summary
    assert list(summary["policies"]) == ["player"]
    results = [episode.total_reward for episode in episodes]
    assert set(map(tuple, np.sort(np.reshape(results, (-1, 2))).tolist())) == {(-1, 1), (0, 0)}
    assert min(episode.length for episode in episodes) == 2  # An illegal move would end it sooner.


@pytest.mark.slow
def test_a_crash_costs_only_the_episodes_in_that_worker(tmp_path):
    class Fragile(games.Signs):
        def play(self, actions):
            if self.time == 3 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                raise RuntimeError
            return super().play(actions)

    summary = train(Fragile, "poca", steps=600, **helpers.SMALL["ppo"]).summary
    assert (summary["status"], summary["restarts"]) == ("finished", 1)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (games.Signs, {"policies": {"cow": "ppo"}}, "No agent matches cow.*cat_0, cat_1, dog"),
        (games.Signs, {"policies": {"*": "ppo"}}, "Give them separate policies"),
        (games.Signs, {"policies": {"cat": {"taus": 1}}}, "policies: cat: PPO has no setting"),
        (games.Signs, {"policies": {"dog": "dqn"}}, "needs a Discrete"),
        (games.Signs, {"teams": [["cat_*"]]}, "'dog' is in none of the teams"),
        (games.Signs, {"policies": {"x": {"agents": ["cat_0", "cta_1"]}}}, "matches cta_1"),
        (games.Signs, {"policies": {"dog": {"frozen": "run", "lr": 1}}}, "plays as it was saved"),
        (games.Signs, {"max_agents": 1}, "Raise max_agents"),
        (games.Sacrifice, {"policies": {"agent": {"frozen": True}}}, "Every policy is frozen"),
        (toys.Match, {"policies": {"red": "ppo"}}, "red would play no agent"),
        (toys.Match, {"self_play": True}, "two or more teams"),
        (toys.Match, {"entities": True}, "entities has no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_get_their_fix(env, settings, message):
    with pytest.raises(pl.InputError, match=message):
        helpers.train(env, workers=0, **settings)


@pytest.mark.slow
def test_check_and_plan_take_many_agents():
    assert pl.check(games.Signs, steps=100).ok
    assert pl.check(tictactoe.env, steps=100).ok
    assert pl.plan(games.Signs, SMALL_MIX).steps_per_second > 0


@pytest.mark.parametrize(("credit", "leaves"), [(True, True), (False, False)])
@pytest.mark.slow
def test_poca_credits_an_agent_with_what_its_group_earns_after_it_has_left(credit, leaves):
    settings = quick("ppo") | {"gamma": 0.95, "posthumous_credit": credit}
    agent = train(games.Sacrifice, "poca", steps=8000, **settings).agent
    assert agent.act([1, 0], deterministic=True) == leaves


@pytest.mark.slow
def test_poca_learns_the_same_credit_in_a_hand_written_loop():
    env, buffer = games.Sacrifice(), pl.Buffer(1000)
    algo = pl.POCA(**quick("ppo") | {"gamma": 0.95, "group_size": 2})
    agent = algo.build(games.BOX, env.action_space("agent_0"), steps=8000)
    for episode in range(1200):
        obs, _ = env.reset()
        while env.agents:
            actions = {name: agent.act(obs[name]) for name in env.agents}
            next_obs, rewards, ended, *_ = env.step(actions)
            for name, action in actions.items():
                buffer.add(
                    obs[name], action, rewards[name], next_obs[name], ended[name], agent=name
                )
            obs = next_obs
        if episode % 32 == 31:
            agent.learn(buffer)
    assert agent.act([1, 0], deterministic=True) == 1


def test_a_group_is_whoever_is_there_as_it_last_reported():
    middle, end, cut = Status.MIDDLE, Status.TERMINATED, Status.TRUNCATED
    rows = [  # Agent, group, first round, last round, is first, status, is open.
        (0, 1, 0, 1, True, end, False),  # 0: leaves at round 1.
        (1, 1, 0, 1, True, middle, False),  # 1
        (1, 1, 1, 3, False, cut, False),  # 2: waits through round 2.
        (1, 1, 3, 4, True, middle, True),  # 3: a new episode, begun in the same round.
        (2, 1, 2, 3, True, end, False),  # 4: joins late.
        (3, 0, 0, 1, True, end, False),  # 5: in no group.
    ]
    steps = StepOrigins(np.zeros(6, int), *map(np.array, zip(*rows, strict=True)))
    continues = np.array([0, 1, 0, 0, 0, 0], bool)
    found = group_members(steps, continues, size=2)
    assert found.now.tolist() == [[0, 1], [1, 0], [2, -1], [3, -1], [4, 2], [5, -1]]
    assert found.later.tolist() == [[2, -1], [2, -1], [8, -1], [9, -1], [8, -1], [-1, -1]]
    assert group_reward_sums(
        steps, np.float32([[1], [2], [4], [8], [16], [32]])
    ).ravel().tolist() == [
        3,
        3,
        20,
        8,
        20,
        32,
    ]


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.slow
def test_attention_reads_a_set_of_any_size_in_any_order(is_padded):
    kwargs = {"is_padded": is_padded}
    agent = learn("ppo", toys.Needles, kwargs, entities=is_padded, lr=2e-3)
    assert score(agent, toys.Needles, kwargs) == 1
    things = np.float32([[1, 0], [-1, 1], [1, 0], *[[0, 0]] * (3 * is_padded)])
    values = [agent.value({"things": x, "own": [0, 0]}) for x in (things, things[::-1])]
    assert values[0] == pytest.approx(values[1], abs=1e-5)
    if not is_padded:
        agent.act({"things": (), "own": [0, 0]})
        with pytest.raises(pl.InputError, match="max_length"):
            agent.act({"things": np.ones((7, 2)), "own": [0, 0]})


def test_a_slow_member_is_paid_what_the_group_earned_before_the_rollout_began():
    buffer = pl.Buffer(100)
    rows = np.zeros(7, Spec.from_spaces(games.BOX, games.BOX).row_dtype)
    decisions = np.zeros(7, Spec.from_spaces(games.BOX, games.BOX).decision_dtype(0))
    rows["group"], rows["agent"], decisions["round"] = (
        1,
        [0, 1, 0, 0, 0, 0, 1],
        [0, 0, 1, 2, 3, 4, 4],
    )
    rows["status"][2:], rows["reward"][2:6] = Status.MIDDLE, 1
    buffer.extend(Segment(rows[:4], decisions[:4]))
    buffer.skip_new()
    buffer.extend(Segment(rows[4:], decisions[4:]))
    assert _group_rewards(buffer, buffer.take_new()).ravel().tolist() == [1, 1, 4]


@pytest.mark.slow
def test_poca_says_so_when_opponents_share_a_group():
    with pytest.warns(UserWarning, match="separate teams"):
        train(games.Duel, "poca", steps=128, **helpers.SMALL["ppo"])


def test_evaluation_lasts_as_long_as_the_env_and_counts_survivors():
    class Relay(games.Game):
        possible_agents = ("a_0", "a_1")

        def begin(self):
            self.agents = ["a_0"]

        def observe(self, agent):
            return np.zeros(2, np.float32)

        def play(self, actions):
            self.agents += ["a_1"] * (self.time == 2)
            return dict.fromkeys(actions, float(self.time)), ["a_0"] * (self.time == 2)

    agent = pl.PPO(hidden=[16]).build(games.BOX, Relay().action_space(0))
    for cap, wanted in (None, (3 + 12) / 2), (3, (3 + 3) / 2):
        assert pl.evaluate(agent, Relay, episodes=1, max_steps=cap, workers=0).returns == [wanted]


@pytest.mark.slow
def test_each_policy_may_have_its_own_length():
    policies = {"cat": {"steps": 320}}
    result = train(games.Signs, policies=policies, policy_steps=640, **helpers.SMALL["ppo"])
    steps = [figures["steps"] for figures in result.summary["policies"].values()]
    assert 320 <= steps[0] < 400
    assert steps[1] == 640


def test_the_console_gives_each_policys_own_return():
    scores = units.scores(0.5, {"predator": 11, "prey": -10}, None)
    assert (scores, units.scores(3, {"agent": 3}, 0.25)) == (
        "return predator 11 / prey -10",
        "return 3, success 25%",
    )
