"""Envs that draw from the global `np.random` and `random` repeat."""

import multiprocessing
import os
import random
import threading

import helpers
import numpy as np
import pytest
import toys
from user_envs import Drawing, Plain

import paceline as pl


def observations(env, workers, seed=0, envs=3, **options):
    """[steps, envs, 2]"""
    with pl.VectorEnv(env, envs, workers=workers, **options) as vector:
        seen = [vector.reset(seed=seed)[0]]
        return np.array(seen + [vector.step(np.zeros(envs, int))[0] for _ in range(30)])


@pytest.mark.parametrize("when", ["always", "constructor", "later", "seeds itself"])
def test_each_env_has_its_own_numbers_on_any_number_of_workers(when):
    alone, split = (observations(Drawing, n, env_kwargs={"when": when}) for n in (0, 2))
    assert np.array_equal(alone, split)
    last = alone[-1].ravel()
    assert len(set(last.tolist())) == len(last)


def test_the_seed_and_the_episode_change_the_numbers():
    seen = observations(Drawing, 0, env_kwargs={"when": "later"})
    assert not np.array_equal(seen, observations(Drawing, 0, 5, env_kwargs={"when": "later"}))
    assert len(set(seen[10:, 0, 0].tolist())) == len(seen[10:])


def test_an_env_that_seeds_itself_gets_the_numbers_that_it_would_get_alone():
    env = Drawing("seeds itself")
    alone = [env.reset(seed=1)[0], *(env.step(0)[0] for _ in range(8))]
    assert np.array_equal(observations(Drawing, 0, env_kwargs={"when": env.when})[:9, 1], alone)


@pytest.mark.slow
def test_draws_at_import_are_the_same_in_every_worker(tmp_path):
    (tmp_path / "table.py").write_text(
        "import numpy as np, user_envs\n"
        "TABLE = np.random.random(2)\n"
        "class Env(user_envs.Drawing):\n"
        "    def draw(self): return super().draw() + TABLE\n"
    )
    name = f"{tmp_path / 'table.py'}:Env"
    assert np.array_equal(observations(name, 1), observations(name, 2))


@pytest.mark.slow
def test_training_and_its_evaluations_repeat(tmp_path):
    found = []
    for workers in (0, 1, 2):
        out = tmp_path / str(workers)
        options = {"envs": 4, "seed": 3, "eval_every": 64, "eval_episodes": 2, "out": out}
        agent = helpers.train(Drawing, workers=workers, **options).agent
        returns = pl.evaluate(out, episodes=2, workers=min(workers, 1)).returns
        found.append((agent.weights_sha256(), list(returns)))
    assert found[0] == found[1] == found[2]


def test_the_callers_own_state_is_left_as_it_was():
    def draws(between):
        np.random.seed(1)
        random.seed(1)
        first = Drawing("later").draw()  # Which leaves a cached Gaussian in both.
        between()
        return [*first, *Drawing("later").draw(), np.random.random(), random.random()]

    seeders = np.random.seed, random.seed
    assert draws(lambda: observations(Drawing, 0)) == draws(lambda: None)
    assert (np.random.seed, random.seed) == seeders


def test_envs_in_two_threads_of_one_process_do_not_share():
    class Slow(Drawing):
        def draw(self):
            threading.Event().wait(0.0005)  # Lets the other thread run in the middle of a call.
            return super().draw()

    expected, found = observations(Slow, 0), []
    threads = [threading.Thread(target=lambda: found.append(observations(Slow, 0))) for _ in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert np.array_equal(found, [expected, expected])


@pytest.mark.slow
def test_a_stuck_env_in_this_process_does_not_hold_up_others():
    entered, release = threading.Event(), threading.Event()

    class Stuck(Plain):
        def score(self, action):
            entered.set()
            return float(release.wait(60))

    thread = threading.Thread(target=observations, args=(Stuck, 0))
    thread.start()
    try:
        assert entered.wait(60)
        assert np.array_equal(observations(Drawing, 0), observations(Drawing, 1))
    finally:
        release.set()
        thread.join(60)


@pytest.mark.parametrize("when", ["always", "seeds itself"])
def test_check_finds_no_problem(when):
    assert pl.check(Drawing, env_kwargs={"when": when}, steps=50).problems == []


class Forking(toys.Constant):
    """Pays the number of different draws among three children, each of which seeds itself anew."""

    def __init__(self):
        draws = multiprocessing.get_context("fork").SimpleQueue()
        for _ in range(3):
            if os.fork() == 0:
                np.random.seed()
                draws.put(np.random.random())
                os._exit(0)
        super().__init__(length=1, reward=len({draws.get() for _ in range(3)}))


@pytest.mark.posix
def test_an_envs_forked_children_can_still_seed_themselves():
    with pl.VectorEnv(Forking) as envs:
        assert envs.call("reward") == (3,)
