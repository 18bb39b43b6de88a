import gymnasium as gym
import helpers
import numpy as np
import pytest
import toys

import paceline as pl


class Unseeded(toys.Match):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class OutOfBounds(toys.Constant):
    observation_space = gym.spaces.Box(0, 0.5, (1,), np.float32)


class NotBytes(toys.Match):
    observation_space = gym.spaces.Box(0, 255, (2,), np.uint8)


class Unsupported(toys.Match):
    observation_space = gym.spaces.Text(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kwargs", "problem"),
    [
        (Unseeded, {}, "seed is ignored"),
        (
            toys.Faulty,
            {"how": "segfault", "call": "close"},
            "access violation" if helpers.IS_WINDOWS else "SIGSEGV",
        ),
        (toys.Faulty, {"how": "raise", "call": "close"}, "in close"),
        (OutOfBounds, {}, "outside its declared bounds [0, 0.5]. Widen"),
        (NotBytes, {}, "declare a float32 Box"),
        (toys.Faulty, {"length": 0}, "No episode ended in 1,000 steps"),
        (toys.Faulty, {"how": "nan", "at": 7}, "obs[1] is nan after 7 steps"),
        (toys.Faulty, {"how": "shape", "at": 500}, "has shape (1,)"),
        (toys.Faulty, {"how": "raise", "call": "constructor"}, "the gearbox jammed"),
        (toys.Faulty, {"how": "sleep"}, f"toys.py:{toys.line_of('sleep')}: no answer"),
        (toys.Faulty, {"how": "sleep", "call": "close"}, "in close at"),
    ],
)
def test_each_problem_is_found(env, kwargs, problem):
    (found,) = pl.check(env, env_kwargs=kwargs, steps=1000, step_timeout=1).problems
    assert problem in found


@pytest.mark.slow
def test_a_slow_step_and_a_converted_dtype_are_only_notes():
    slow, old = pl.check(toys.Timed, env_kwargs={"sleep": 0.003}, steps=50), pl.check(toys.OldApi)
    assert (slow.problems, old.problems) == ([], [])
    assert "Raise envs and workers" in slow.notes[0]
    assert "float32 is declared" in old.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "code", "words"),
    [
        ("CartPole-v1", 0, "A step takes"),
        ("toys:Masked", 0, "No problems"),
        (f"{__file__}:Unseeded", 1, "self.np_random"),
        (f"{__file__}:Unsupported", 2, "Turn the text into numbers"),
        ("Nope-v0", 2, "no Gymnasium env"),
    ],
)
def test_the_command(env, code, words):
    done = helpers.run("check", env)
    assert done.returncode == code
    assert words in done.stdout + done.stderr
