"""A critic that sees what the actor does not."""

import games
import helpers
import numpy as np
import onnx_models
import pytest
from helpers import slow
from keyed_envs import Clock, Secret
from learning import QUICK, train

import paceline as pl


def last_metrics(algo, env_kwargs, **settings):
    quick = QUICK["ppo" if algo == "ppo" else "sac"] | {"normalize_rewards": False}
    options = {"env_kwargs": env_kwargs, "envs": 8, "workers": 0, "progress": False}
    with pl.Trainer(Secret, algo, **quick | options | settings) as trainer:
        return list(trainer)[-1].metrics, trainer.agent


@pytest.mark.parametrize("algo", ["ppo", slow("sac"), slow("td3")])
@pytest.mark.parametrize("critic_state", [True, slow(["secret"])])
def test_only_the_critic_knows_the_secret(algo, critic_state):
    kwargs = {"in_obs": critic_state is not True, "continuous": algo != "ppo"}
    metrics, agent = last_metrics(algo, kwargs, critic_state=critic_state)
    assert metrics["value_loss"] < 1  # Without the secret, it would be its variance: 25.
    for cue in -1, 1:
        obs = [cue] if critic_state is True else {"cue": [cue]}
        assert (np.ravel(agent.act(obs, deterministic=True))[0] > 0) == (cue > 0)
    if critic_state is not True:
        values = [agent.value({"cue": [1], "secret": [x]}) for x in (-5, 5)]
        assert values == pytest.approx([-4, 6], abs=0.5)


def test_without_it_the_critic_cannot_know():
    metrics, _ = last_metrics("ppo", {"in_obs": False})
    assert metrics["value_loss"] == pytest.approx(25, abs=3)


@pytest.mark.slow
@pytest.mark.parametrize("critic_state", [True, "secret"])
def test_it_repeats_resumes_and_exports_without_the_state(critic_state, out, tmp_path):
    options = {"critic_state": critic_state, "env_kwargs": {"in_obs": critic_state is not True}}
    runs = [helpers.train(Secret, workers=n, out=out / str(n), **options) for n in (0, 2)]
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    assert pl.train(out=out / "0", resume=True, steps=320, progress=False).agent.steps == 320
    assert len(pl.evaluate(out / "0", episodes=2).returns) == 2
    signature = onnx_models.signature(pl.export(out / "0", tmp_path / "a.onnx"))
    assert [x for x in signature if "obs" in x] == ["obs" if critic_state is True else "obs.cue"]


@pytest.mark.slow
def test_each_agents_row_holds_a_pettingzoo_envs_state():
    buffer, _ = helpers.buffer_after(
        "mpe2.simple_spread.simple_spread:parallel_env", "ppo", critic_state=True
    )
    rows = buffer.records(np.array(buffer.ids)).rows
    joined = rows["obs_state"].reshape(len(rows), 3, -1)  # It is all three observations.
    np.testing.assert_array_equal(joined[np.arange(len(rows)), rows["agent"]], rows["obs"])


def test_a_classic_envs_state_array_is_read():
    buffer, _ = helpers.buffer_after("CartPole-v1", "ppo", critic_state=True, workers=0)
    rows = buffer.records(np.array(buffer.ids)).rows
    np.testing.assert_array_equal(rows["obs_state"], rows["obs"])


def with_state(state, state_space=None):
    return type("Env", (Clock,), {"state": state, "state_space": state_space})


@pytest.mark.parametrize(
    ("env", "algo", "critic_state", "message"),
    [
        (with_state(lambda _: {"a": 1}), "ppo", True, "give the env a state_space"),
        (with_state(lambda _: ([1], [2, 3])), "ppo", True, "give the env a state_space"),
        (with_state(lambda _: [1], state_space=1), "ppo", True, "state_space, which is 1"),
        (with_state(lambda _, n=[]: n.append(0) or n), "ppo", True, r"had the shape \(1,\)"),
        ("FrozenLake-v1", "ppo", True, r"a state\(\) method"),
        (games.Signs, "ppo", True, r"a state\(\) method"),
        ("vector:CartPole-v1", "ppo", True, r"has no state\(\)"),
        (Secret, "ppo", ["secrt"], "Did you mean 'secret'"),
        (Secret, "ppo", ["secret", "cue"], "nothing to see"),
        (Secret, "poca", ["secret"], "no effect in POCA"),
        (Secret, "dqn", True, "belongs to PPO"),
    ],
)
def test_bad_input_is_refused_with_the_fix(env, algo, critic_state, message):
    with pytest.raises(pl.InputError, match=message):
        train(env, algo, critic_state=critic_state, steps=8)
