import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import paceline as pl
from paceline.core.codecs import ActionCodec, ObservationCodec
from paceline.core.specs import Spec
from paceline.nets.normalizers import Normalizer

ANY = spaces.Box(-1, 1, (2,))
ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Box(100, 200, (2,), np.float32),
    spaces.Box(0.1, 0.7, (), np.float32),
    spaces.Box(np.array([-np.inf, 5, -np.inf, 2]), np.array([np.inf, np.inf, -5, 2]), dtype=float),
    spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-1, 0]]),
    spaces.MultiBinary(3),
    spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), ANY]), b=spaces.Discrete(4, start=10)),
]


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@given(value=st.floats(-50, 50), pick=st.floats(0, 0.999))
def test_actions_always_fall_inside_the_space(space, value, pick):
    spec = Spec.from_spaces(ANY, space)
    record = np.zeros(1, spec.action_dtype)
    record["continuous"], record["discrete"] = value, np.array(spec.branches) * pick
    assert ActionCodec(spec).decode(record)[0] in space


def test_minus_one_and_one_are_the_bounds():
    spec = Spec.from_spaces(ANY, spaces.Box(100, 200, (3,)))
    record = np.zeros(1, spec.action_dtype)
    record["continuous"] = [-1, 0.5, 1]
    assert ActionCodec(spec).decode(record)[0].tolist() == [100, 175, 200]


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_specs_survive_strict_json(space):
    spec = Spec.from_spaces(space, space)
    assert Spec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False))) == spec


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
def test_ppo_acts_in_every_space_from_every_space(space):
    agent = pl.PPO(hidden=[4]).build(space, space)
    assert agent.act(space.sample()) in space


@pytest.mark.parametrize("obs", [np.array([0.5, 1.0]), [0.5, 1], (0.5, True), [[0.5, 1]]])
def test_float32_accepts_whatever_converts(obs):
    assert ObservationCodec(Spec.from_spaces(ANY, ANY)).encode(obs)[0].tolist() == [0.5, 1]


@pytest.mark.parametrize(
    ("space", "obs", "cause"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), [0.3], "holds 0.3"),
        (spaces.Box(0, 255, (1,), np.uint8), [300], "holds 300"),
        (spaces.Discrete(3), 3, "holds 3"),
        (ANY, 0.5, r"shape \(\)"),
        (ANY, np.zeros(3), r"shape \(3,\)"),
        (ANY, None, "Use numbers"),
        (spaces.Dict(speed=ANY), {"sped": [0, 0]}, "obs.speed"),
    ],
)
def test_observations_that_contradict_the_space_are_named(space, obs, cause):
    with pytest.raises(pl.InputError, match=cause):
        ObservationCodec(Spec.from_spaces(space, ANY)).encode(obs)


def test_a_mask_must_allow_something_unless_the_episode_is_over():
    codec = ObservationCodec(Spec.from_spaces(ANY, spaces.MultiDiscrete([2, 2])))
    assert codec.mask(None, ([0, 1], [1, 1])).tolist() == [False, True, True, True]
    assert codec.mask(None, [1, 1, 0, 0], is_final=True).all()
    with pytest.raises(pl.InputError, match="forbids every action"):
        codec.mask(None, [1, 1, 0, 0])


@pytest.mark.parametrize(
    ("algo", "observations", "actions", "fix"),
    [
        (pl.DQN, ANY, ANY, "Use sac or ppo"),
        (pl.DQN, ANY, spaces.MultiDiscrete([2, 2]), "Use sac or ppo"),
        (pl.SAC, ANY, spaces.Box(0, np.inf, (1,)), "finite bounds"),
        (pl.PPO, spaces.Text(5), ANY, "Turn the text into numbers"),
    ],
)
def test_unusable_spaces_are_refused_with_the_fix(algo, observations, actions, fix):
    with pytest.raises(pl.InputError, match=fix):
        algo().build(observations, actions)


@pytest.mark.parametrize(
    "mask",
    [
        {"move": [1, 0, 0], "attack": [0, 1]},
        {"move": [1, 0, 0], "aim": None, "attack": [0, 1]},
        (None, [0, 1], [1, 0, 0]),
        [0, 1, 1, 0, 0],
    ],
    ids=str,
)
def test_a_mask_follows_the_action_spaces_keys(mask):
    actions = spaces.Dict({"move": spaces.Discrete(3), "attack": spaces.Discrete(2), "aim": ANY})
    agent = pl.PPO(hidden=[4]).build(ANY, actions)
    chosen = [agent.act([0, 0], mask) for _ in range(20)]
    assert {(action["move"], action["attack"]) for action in chosen} == {(0, 1)}


@pytest.mark.parametrize("brightest", [1, 255])
def test_images_are_standardised_whatever_their_range(brightest):
    spec = Spec.from_spaces(spaces.Box(0, brightest, (32, 32), np.uint8), ANY)
    frames = {"obs": (np.indices((2, 32, 32))[2] % 2 * brightest).astype(np.uint8)}
    normalizer = Normalizer(spec, observations=True, rewards=False)
    normalizer.observe(frames)
    assert np.unique(normalizer.features(frames)["obs"]) == pytest.approx([-1, 1])


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (
            {"a": spaces.Discrete(2)},
            {"arm": {"say": spaces.Text(4)}},
            r"action_space\['arm'\]\['say'\].*numbers",
        ),
        (
            {"map": spaces.Graph(spaces.Discrete(2), None)},
            {"a": spaces.Discrete(2)},
            r"\['map'\].*Pad it",
        ),
        (
            {"a": spaces.Box(0, 1, (0,))},
            {"a": spaces.Discrete(2)},
            r"observation_space\['a'\].*is empty",
        ),
    ],
)
def test_a_refused_space_names_its_key_and_the_fix(observations, actions, message):
    def as_space(tree):
        return (
            spaces.Dict({k: as_space(x) for k, x in tree.items()}) if type(tree) is dict else tree
        )

    with pytest.raises(pl.InputError, match=message):
        pl.PPO().build(as_space(observations), as_space(actions))
