"""`evaluate --video`, read back frame by frame."""

from typing import ClassVar

import av
import gymnasium as gym
import numpy as np
import pytest
import toys

import paceline as pl


class Fading(toys.Constant):
    """Each step is brighter than the last. Its sides are odd, which codecs do not take."""

    metadata: ClassVar = {"render_fps": 10}

    def __init__(self, render_mode=None):
        super().__init__(length=3)
        self.render_mode = render_mode

    def reset(self, **options):
        self.shade = 20
        return super().reset(**options)

    def step(self, action):
        self.shade += 60
        return super().step(action)

    def render(self):
        return np.full((201, 301, 3), self.shade) if self.render_mode == "rgb_array" else None


class Unasked(Fading):
    """It takes no render_mode, and draws a few grey pixels from 0 to 1."""

    def __init__(self):
        super().__init__()

    def render(self):
        return np.full((4, 6), self.shade / 255)


def agent_for(env):
    return pl.PPO(hidden=[16]).build(env.observation_space, env.action_space)


def frames(path):
    with av.open(path) as video:
        return [(x.time, x.to_ndarray(format="rgb24")) for x in video.decode(video=0)]


@pytest.mark.parametrize(
    ("env", "name", "shape"),
    [
        (Fading, "a.gif", (202, 302, 3)),
        (Fading, "new/a.MP4", (202, 302, 3)),
        (Unasked, "a.webm", (128, 192, 3)),
    ],
)
def test_every_step_of_every_episode_is_filmed(tmp_path, env, name, shape):
    pl.evaluate(agent_for(env()), env, episodes=2, video=tmp_path / name, workers=0)
    times, images = zip(*frames(tmp_path / name), strict=True)
    np.testing.assert_allclose([x.mean() for x in images], [20, 80, 140, 200] * 2, atol=4)
    np.testing.assert_allclose(times, np.arange(8) / 10, atol=0.01)
    assert images[0].shape == shape


@pytest.mark.slow
def test_filming_leaves_the_returns_as_they_were(tmp_path):
    agent = agent_for(gym.make("CartPole-v1"))
    filmed = pl.evaluate(agent, "CartPole-v1", episodes=2, video=tmp_path / "a.gif")
    assert filmed == pl.evaluate(agent, "CartPole-v1", episodes=2, workers=0)
    assert len(frames(tmp_path / "a.gif")) == sum(filmed.lengths) + 2


@pytest.mark.parametrize(("name", "message"), [("a.avi", r"\.gif, \.mp4"), ("a.gif", "rgb_array")])
def test_a_refusal_leaves_the_folder_as_it_was(tmp_path, name, message):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(pl.InputError, match=message):
        pl.evaluate(agent_for(toys.Constant()), toys.Constant, video=tmp_path / name, workers=0)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
