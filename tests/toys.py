"""Tiny envs whose right answers are known, and envs that misbehave on request."""

import ctypes
import faulthandler
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import Simulator

UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float32)
_sleep_with_gil = ctypes.PyDLL("kernel32").Sleep if os.name == "nt" else ctypes.PyDLL(None).sleep


class Constant(gym.Env):
    """One state and a reward of `reward`. It is cut, or ends, every `length` steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, continuous=False, length=5, terminates=False, reward=1.0):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.length, self.terminates, self.reward = length, terminates, reward

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        obs = np.ones(1, np.float32)
        return obs, self.reward, ended and self.terminates, ended and not self.terminates, {}


class Corridor(gym.Env):
    """States 0, 1, 2 in turn, then a reward of 1. With `cut`, state 2 pays for ever instead."""

    observation_space = spaces.Discrete(3)

    def __init__(self, continuous=False, cut=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.cut = cut

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        reward, self.time = float(self.time >= 2), self.time + 1
        return min(self.time, 2), reward, self.time == 3 and not self.cut, self.time == 4, {}


class Match(gym.Env):
    """Each step shows a sign, which the action must match. The best return is 10 * `pay`."""

    observation_space = UNBOUNDED

    def __init__(self, actions="discrete", scale=1.0, shift=0.0, pay=1.0, reuse=False, jitter=0.0):
        self.action_space = {
            "discrete": spaces.Discrete(3, start=-1),
            "box": spaces.Box(100, 200, (1,), np.float32),
            "unbounded": spaces.Box(-np.inf, np.inf, (1,), np.float32),
            "mixed": spaces.Dict(turn=spaces.MultiDiscrete([3, 2]), push=spaces.Box(-2, 2, (1,))),
        }[actions]
        self.kind, self.scale, self.shift, self.pay = actions, scale, shift, pay
        self.shared, self.jitter = np.zeros(2, np.float32) if reuse else None, jitter

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        if action not in self.action_space:
            os._exit(99)  # Louder than an exception, which training would survive.
        if self.jitter:
            time.sleep(random.random() * self.jitter)
        reward = self.score(action)
        self.time += 1
        info = {"time": self.time, "nested": {"half": 0.5}, "words": "not a number"}
        return self.observe(), reward * self.pay, self.time == 10, False, info

    def score(self, action):
        if self.kind == "discrete":
            return float(action == self.sign)
        if self.kind == "mixed":
            turned = action["turn"][0] == self.sign + 1
            return 0.5 * turned + 0.5 * (1 - abs(action["push"][0] - self.sign))
        value = (action[0] - 150) / 50 if self.kind == "box" else action[0]
        return 1 - abs(value - 0.5 * self.sign)

    def observe(self):
        self.sign = int(self.np_random.choice([-1, 1]))
        obs = np.array([self.sign, self.np_random.normal()], np.float32) * self.scale + self.shift
        if self.shared is None:
            return obs
        self.shared[:] = obs
        return self.shared


class Masked(gym.Env):
    """The higher the action the better, but the best ones are often forbidden."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(4), parts=spaces.Tuple([spaces.Discrete(2), UNBOUNDED])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        if not self.mask[action]:
            os._exit(99)
        reward = float(action == np.flatnonzero(self.mask)[-1])
        return self.observe(), reward, True, False, {}

    def observe(self):
        self.mask = self.np_random.integers(0, 2, 4).astype(np.int8)
        self.mask[0] = 1
        return {"action_mask": self.mask, "parts": (1, [0.0, 0.0])}


class OldApi:
    """As `gym` before 0.26 had it. Cut every five steps."""

    observation_space, action_space = UNBOUNDED, spaces.Discrete(2)

    def seed(self, seed):
        self.value = seed % 100

    def reset(self):
        self.time = 0
        return [self.value, 0]

    def step(self, action):
        self.time += 1
        info = {"TimeLimit.truncated": True} if self.time == 5 else {}
        return np.array([self.value, self.time], np.float64), 1, self.time == 5, info


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__("the gearbox jammed")
        self.lock = threading.Lock()


class Faulty(gym.Env):
    """Does `how` in the `at`th use of `call`: every time, or once if given a `marker` file."""

    observation_space, action_space = UNBOUNDED, spaces.Discrete(2)

    def __init__(self, call="step", how="nothing", at=1, marker=None, length=10, seconds=1e6):
        self.call, self.how, self.at, self.marker = call, how, at, marker
        self.length, self.seconds, self.calls = length, seconds, 0
        self.misbehave("constructor")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        how = self.misbehave("reset")
        return np.array([0, np.nan if how == "nan" else 0], np.float32), {}

    def step(self, action):
        how = self.misbehave("step")
        self.time += 1
        obs = np.array([self.time, np.nan if how == "nan" else 0], np.float32)
        reward = np.inf if how == "inf_reward" else 1.0
        return obs[:1] if how == "shape" else obs, reward, False, self.time == self.length, {}

    def close(self):
        self.misbehave("close")

    def misbehave(self, call):
        self.calls += call == self.call
        if call != self.call or self.calls != self.at:
            return None
        if self.marker is not None:
            try:
                Path(self.marker).open("x").close()
            except FileExistsError:
                return None
        if self.how == "sleep":
            time.sleep(self.seconds)  # line: sleep
        elif self.how == "spin":
            any(iter(int, 1))  # line: spin
        elif self.how == "hold_gil":
            _sleep_with_gil(1_000_000)  # line: hold_gil
        elif self.how == "raise":
            raise UnpicklableError(1, 2)  # line: raise
        elif self.how == "sys_exit":
            sys.exit(3)  # line: sys_exit
        elif self.how == "exit":
            os._exit(7)  # line: exit
        elif self.how == "segfault":
            faulthandler._read_null()  # line: segfault
        return self.how


def line_of(how):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# line: {how}"))


class Parent(Faulty):
    """Starts a simulator of its own, in a new session, and notes both process ids in `folder`."""

    def __init__(self, folder, disowns=False, **options):
        command = [sys.executable, "-c", "import time; time.sleep(1000)"]
        unmarked = {key: x for key, x in os.environ.items() if not key.startswith("PACELINE")}
        child = subprocess.Popen(command, start_new_session=True, env=unmarked if disowns else None)
        for pid in (child.pid, os.getpid()):
            Path(folder, f"{pid}.pid").touch()
        super().__init__(**options)


def _lock(file):
    """Until it is closed, or its process ends. Raises OSError if it is locked already."""
    if os.name == "nt":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Licensed(Faulty):
    """Only `licences` copies may be open at once, and the first `refusals` tries fail."""

    def __init__(self, folder, licences=99, refusals=0, **options):
        refused = list(Path(folder).glob("refusal-*"))
        if len(refused) < refusals:
            Path(folder, f"refusal-{len(refused)}").write_text(str(time.monotonic()))
            raise ConnectionError("the licence server is busy")
        for number in range(licences):
            self.licence = Path(folder, f"licence-{number}").open("a")  # noqa: SIM115
            try:
                _lock(self.licence)
                break
            except OSError:
                self.licence.close()
        else:
            Path(folder, "over-the-limit").touch()
        super().__init__(**options)

    def close(self):
        self.licence.close()


class Chatty(Faulty):
    """Prints without pause, and fills `info` with megabytes and ever new keys."""

    def step(self, action):
        print("chatter " * 500)
        *result, _ = super().step(action)
        fresh = {f"key-{random.random()}": 1 for _ in range(20)}
        return *result, {"blob": bytes(2_000_000), **fresh}


class Timed(Faulty):
    """Sleeps in each step."""

    def __init__(self, sleep=0.0):
        super().__init__(length=20)
        self.sleep = sleep

    def step(self, action):
        time.sleep(self.sleep)
        return super().step(action)


class Crowd(Simulator):
    """Two behaviours, whose agents come, go and take turns.

    Runner n joins at step n, lasts three steps, and is replaced at once. The judge decides on
    every second step. A runner's observation is [its age, its last action]; its reward, the action.
    """

    teams = {"runner": (2,), "judge": (0,)}  # noqa: RUF012

    def __init__(self):
        runner = Spec.from_spaces(UNBOUNDED, spaces.Discrete(5))
        judge = Spec.from_spaces(spaces.Discrete(2), spaces.Box(-1, 1, (1,)))
        self.specs = {"runner": Spec(runner.observations, runner.actions, 3, 2), "judge": judge}

    def reset(self, seed, out):
        self.time, self.ages = 0, {0: 0}
        out.add("runner", 0, Status.FIRST, 0, [0, 0], group=1, team=2)
        out.add("judge", 0, Status.FIRST, 0, 0)

    def step(self, actions, out):
        self.time += 1
        for slot, action in zip(list(self.ages), actions["runner"], strict=True):
            age = self.ages[slot] = self.ages[slot] + 1
            status = Status.TERMINATED if age == 3 else Status.MIDDLE
            out.add("runner", slot, status, [action, -1], [age, action], group=1, team=2)
            if age == 3:
                self.ages[slot] = 0
                out.add("runner", slot, Status.FIRST, 0, [0, 0], group=1, team=2)
        if self.time < 3:
            self.ages[self.time] = 0
            out.add("runner", self.time, Status.FIRST, 0, [0, 0], group=1, team=2)
        if self.time % 2 == 0:
            out.add("judge", 0, Status.MIDDLE, 1, 1)
        return False


class Recall(gym.Env):
    """Shows a sign, then nothing for three steps, and pays 1 if the last action matches it."""

    observation_space = UNBOUNDED

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, self.np_random.choice([-1, 1])
        return np.array([self.sign, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        is_right = (np.ravel(action)[0] > 0) == (self.sign > 0)
        obs = np.array([0, self.time], np.float32)
        return obs, float(is_right and self.time == 4), self.time == 4, False, {}


class Everything(gym.Env):
    """An image shows a side and goes dark. Then each part of the action must match the side.

    The best return is 1. Choice 2 of the first branch is always forbidden.
    """

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 6, 6), np.uint8),
        other=spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Tuple(
        [spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(1), spaces.Box(0, 4, (1,))]
    )
    INFO = {"action_mask": [1, 1, 0, 1, 1, 1, 1]}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.side = 0, int(self.np_random.integers(2))
        image = np.zeros((3, 6, 6), np.uint8)
        image[1, :, 3 * self.side : 3 * self.side + 3] = 200
        return {"camera": image, "other": (5, np.int8([0, 1]))}, self.INFO

    def step(self, action):
        if action not in self.action_space or action[0][0] == 2:
            os._exit(99)
        self.time += 1
        choices = [*action[0], action[1][0], action[2][0] > 2]
        reward = np.mean(np.equal(choices, self.side)) * (self.time == 2)
        obs = {"camera": np.zeros((3, 6, 6), np.uint8), "other": (6, np.int8([0, 1]))}
        return obs, reward, self.time == 2, False, self.INFO


class Parametric(Constant):
    """Pays its `level` in one step, and shows in `info` the options of its latest reset."""

    def __init__(self, crashes_at=None):
        super().__init__(length=1)
        self.crashes_at = crashes_at

    def reset(self, *, seed=None, options=None):
        self.options = options
        return super().reset()

    def step(self, action):
        if self.options["level"] == self.crashes_at and random.random() < 0.02:
            os._exit(1)
        obs, _, *ends, _ = super().step(action)
        return obs, self.options["level"], *ends, self.options


class Needles(gym.Env):
    """Some things are shown, and one has a mark. The action must match that one's sign."""

    action_space = spaces.Discrete(2)

    def __init__(self, is_padded=False):
        self.is_padded = is_padded
        things = spaces.Box(-1, 1, (6, 2)) if is_padded else spaces.Sequence(UNBOUNDED)
        things.max_length = 6
        self.observation_space = spaces.Dict(things=things, own=UNBOUNDED)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(1, 7)
        things = np.float32([[self.np_random.choice([-1, 1]), 0] for _ in range(count)])
        things[marked := self.np_random.integers(count), 1] = 1
        self.answer = int(things[marked, 0] > 0)
        things = np.pad(things, [(0, 6 - count), (0, 0)]) if self.is_padded else tuple(things)
        self.obs = {"things": things, "own": np.zeros(2, np.float32)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}
