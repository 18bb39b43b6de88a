"""Each episode's last `info`, from every kind of env, and the success rate that follows from it."""

import functools

import helpers
import jax.numpy as jnp
import judged
import numpy as np
import pytest
from gymnasium import spaces
from helpers import slow, train

import paceline as pl
from paceline.core import infos


class JaxCounted(pl.JaxEnv):
    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.zeros(2)

    def step(self, key, time, action):
        time += 1
        is_over = (time >= 2) & (action == 1) | (time == 5)
        info = {"time": time, "is_success": is_over & (time % 2 == 0)}
        return time, jnp.zeros(2), 1.0, is_over, False, info


def vectorized(mode):
    return pl.Vectorized(functools.partial(judged.vector, mode=mode))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (judged.Counted, {"workers": 0}),
        # Long enough for the workers to act by themselves, and to be cut short by faults.
        slow(judged.Counted, {"workers": 2, "steps": 4096, "env_kwargs": {"nan_every": 97}}),
        slow(judged.Counted, {"workers": 2, "pace": "realtime"}),
        (vectorized("NextStep"), {"workers": 0, "envs_per_instance": 4}),
        (vectorized("SameStep"), {"workers": 0}),
        slow(vectorized("Disabled"), {"workers": 1, "steps": 2048}),
        slow(JaxCounted, {}),
    ],
)
def test_every_episode_has_its_own_last_info(env, options):
    summary = train(env, callbacks=(seen := judged.Listener()), **options).summary
    assert len(seen.episodes) > 40
    assert [x.info["time"] for x in seen.episodes] == [x.length for x in seen.episodes]
    assert summary["success_rate"] == np.mean([not x.length % 2 for x in seen.episodes[-100:]])


def test_an_info_is_copied_and_what_cannot_be_sent_becomes_text():
    train(judged.Counted, callbacks=(seen := judged.Listener()), workers=0)
    assert all(x.info["reused"] == [x.length] for x in seen.episodes)
    assert "lock" in seen.episodes[0].info["lock"]


@pytest.mark.parametrize("env", [judged.Counted, slow(JaxCounted)])
def test_evaluation_counts_success_by_episodes(env):
    agent = pl.PPO(hidden=[16]).build(judged.Counted().observation_space, spaces.Discrete(2))
    played = pl.evaluate(agent, env, episodes=12, sample=True, workers=0)
    assert [info["time"] for info in played.infos] == played.lengths
    assert 0 < played.success_rate == np.mean([not n % 2 for n in played.lengths]) < 1
    assert played.to_json()["success_rate"] == played.success_rate


def test_the_rate_is_shown_can_stop_a_run_and_outlives_a_resume(out, capfd):
    options = {"workers": 0, "out": out, "report_every": 64}
    first = train(judged.Counted, stop={"success_rate": 0.1}, progress=True, **options).summary
    assert (first["steps"], first["reason"]) == (64, "success_rate >= 0.1")
    assert f"success {first['success_rate']:.0%}" in capfd.readouterr().out
    again = train(judged.Counted, resume=True, **options).summary
    assert again["success_rate"] == helpers.records(out / "metrics.jsonl")[-1]["success_rate"]


def test_an_env_that_never_tells_has_no_rate(out):
    assert train("CartPole-v1", workers=0, out=out).summary["success_rate"] is None
    assert "success_rate" not in (out / "metrics.jsonl").read_text()


def test_success_is_read_in_any_form():
    true = [True, 1.0, np.float32(1), np.array([True]), [True, True], "True", jnp.array([1])]
    false = [None, 0, np.nan, [False], [], np.array([[0.0]]), "False", jnp.array([False])]
    read = [infos.is_success(infos.plain({"is_success": x})) for x in true + false]
    assert read == [True] * len(true) + [False] * len(false)
