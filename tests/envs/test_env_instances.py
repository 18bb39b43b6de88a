"""An env that is passed as an object keeps its edits, although `EzPickle` would rebuild it."""

import importlib
import threading

import gymnasium as gym
import helpers
import numpy as np
import pytest
from user_envs import RandomPrize, Rebuilt

import paceline as pl

pytestmark = pytest.mark.filterwarnings("error:The constructor of", "ignore:builtin type")


def make(name, **kwargs):
    pytest.importorskip("Box2D" if name.startswith(("Lunar", "Bipedal", "Car")) else "mujoco")
    return gym.make(name, **kwargs)


def trajectory(env, steps=20):
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(steps)]
    return actions, np.array([env.reset(seed=0)[0], *(env.step(x)[0] for x in actions)])


def assert_copy_plays_the_same(env, workers):
    with pl.VectorEnv(env, 1, workers=workers) as copy:
        actions, expected = trajectory(env)
        seen = [copy.reset(seed=0)[0][0], *(copy.step(np.array([x]))[0][0] for x in actions)]
    np.testing.assert_allclose(seen, expected, atol=1e-6)


def low_gravity(env):
    env.model.opt.gravity[2] = -1.6


def heavy_and_slow(env):
    env.model.body_mass[1:] *= 3
    env.model.opt.timestep, env.frame_skip = 0.001, 2


EDITS = [
    ("Hopper-v5", low_gravity),
    ("Walker2d-v5", heavy_and_slow),
    ("LunarLander-v3", lambda env: setattr(env, "gravity", -1.6)),
    ("BipedalWalker-v3", lambda env: setattr(env.world, "gravity", (0, -1.6))),
]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "has_played"), [(0, False), (0, True), (1, True)])
@pytest.mark.parametrize(("name", "edit"), EDITS, ids=[name for name, _ in EDITS])
def test_mujoco_and_box2d_keep_their_edits(name, edit, workers, has_played):
    env = make(name)
    if has_played:
        trajectory(env, 40)
    edit(env.unwrapped)
    assert_copy_plays_the_same(env, workers)


@pytest.mark.parametrize("name", ["Ant-v5", "LunarLander-v3", "BipedalWalkerHardcore-v3"])
def test_an_unedited_instance_works_even_after_it_has_played(name):
    env = make(name, render_mode=None if name == "Ant-v5" else "rgb_array")
    trajectory(env, 40)
    if env.render_mode:
        env.render()
    assert_copy_plays_the_same(env, 0)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", [lambda env: env, lambda env: lambda: env], ids=["env", "closure"])
def test_training_sees_an_edit(workers, form):
    env = gym.wrappers.TimeLimit(Rebuilt(), 4)
    env.unwrapped.prize = 5.0
    with helpers.trainer(form(env), envs=1, workers=workers, steps=64) as trainer:
        assert [report.return_mean for report in trainer] == [20.0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("api", ["env", "parallel_env"])
def test_pettingzoo_keeps_its_edits(api, workers):
    pytest.importorskip("mpe2")
    env = getattr(importlib.import_module("mpe2.simple_v3"), api)()
    env.reset(seed=0)
    env.unwrapped.max_cycles = 1
    with helpers.pool_of(env, workers=workers) as pool:
        pool.receive()
        pool.send({k: np.zeros(1, x.action_dtype) for k, x in pool.description.specs.items()})
        (rows,) = pool.receive().values()
        assert rows["status"].tolist() == [3, 0]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_that_cannot_be_carried_is_refused(workers):
    env = Rebuilt()
    env.connection = threading.Lock()
    with pytest.raises(pl.InputError, match=r"Rebuilt: connection changed.*Pass a function"):
        pl.VectorEnv(env, workers=workers)


def test_a_body_added_to_a_box2d_world_is_refused():
    env = make("BipedalWalker-v3")
    env.unwrapped.world.CreateStaticBody(position=(5, 5))
    with pytest.raises(pl.InputError, match=r"world\.bodies"):
        pl.VectorEnv(env, workers=0)


def test_what_the_constructor_sets_at_random_stays_each_copys_own():
    with (
        pytest.warns(UserWarning, match="RandomPrize sets prize differently each time"),
        pl.VectorEnv(RandomPrize(), 2, workers=0) as copies,
    ):
        assert len(set(copies.get_attr("prize"))) == 2
