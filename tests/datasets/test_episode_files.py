"""Writing and reading episode files, valid and damaged."""

import codecs
import json
import pickle
import tracemalloc
import warnings

import fake_game
import gymnasium as gym
import numpy as np
import pytest
import recordings
import toys
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import batch_of, json_lines, pack, step_lines

import paceline as pl
from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.datasets import json_files, unpickling

MATCH = toys.Match("box")
SPACES = MATCH.observation_space, MATCH.action_space
STEPS = list(recordings.played(MATCH, lambda env: np.float32([150 + 25 * env.sign]), 25))
RECORDS = [  # Each holds the action that led to it.
    ([0, 0], 0, False, False, 0, 0),
    ([1, 0], 1, False, False, 0.5, 2),
    ([2, 0], 2, True, False, -3, 1),
    ([3, 0], 0, False, False, 0, 0),
    ([4, 0], 4, True, True, 0.25, 2),
]


def packed_batch(steps, protocol=5):
    obs, new_obs = (pack(np.array([step[at] for step in steps]), protocol) for at in (0, 3))
    return batch_of(steps, obs=obs, new_obs=new_obs)


def read(folder, data, *known, name="a.json", **options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return pl.read_episodes(folder / name, *known, **options)


def are_same(first, second):
    return np.array_equal(first.rows, second.rows) and np.array_equal(first.actions, second.actions)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "play.episodes"
    with pl.EpisodeWriter(path, *SPACES) as writer:
        for step in STEPS:
            writer.add(*step)
    return path


def test_what_was_written_is_read_back(own):
    episodes = pl.read_episodes(own)
    assert (episodes.steps, episodes.returns) == (25, [10, 10, 5])
    ends = episodes.rows["status"][episodes.rows["status"] > Status.MIDDLE]
    assert ends.tolist() == [Status.TERMINATED, Status.TERMINATED, Status.TRUNCATED]
    assert np.array_equal(episodes.rows["obs"][:10], [step[0] for step in STEPS[:10]])
    assert np.array_equal(episodes.actions["continuous"][1:11, 0], episodes.rows["obs"][:10, 0] / 2)


def test_the_writer_sorts_out_envs_keeps_masks_and_loses_nothing_on_an_error(tmp_path):
    def write():
        with pl.EpisodeWriter(tmp_path / "a", spaces.Discrete(9), spaces.Discrete(2)) as writer:
            writer.add(0, 1, 1, 1, False, env="a")
            writer.add(5, 0, 10, 6, True, env="b")
            writer.add(1, 0, 2, 2, False, mask=[1, 0], env="a")
            writer.add(2, 7, 0, 3, False, env="a")

    with pytest.raises(pl.InputError, match=r"Step 4 .*action holds 7"):
        write()
    episodes = pl.read_episodes(tmp_path / "a")
    assert (episodes.rows["obs"].tolist(), episodes.returns) == ([0, 1, 2, 5, 6], [3, 10])
    assert episodes.rows["mask"].all(axis=1).tolist() == [True, False, True, True, True]
    with pytest.raises(pl.InputError, match="exists"):
        write()


LAYOUTS = {
    "plain": json_lines(batch_of(STEPS)),
    "split within episodes": json_lines(batch_of(STEPS[:7]), batch_of(STEPS[7:])),
    "a step on each line": json_lines(*(batch_of([step]) for step in STEPS)),
    "no batch axis": step_lines(batch_of(STEPS, eps_id=[f"e{n // 10}" for n in range(25)])),
    "no batch axis, packed": step_lines(batch_of(STEPS, obs=[pack(step[0]) for step in STEPS])),
    **{f"packed, protocol {n}": json_lines(packed_batch(STEPS, n)) for n in (3, 4, 5)},
    "each row packed": json_lines(batch_of(STEPS, obs=[pack(step[0]) for step in STEPS])),
    "dones": json_lines(
        batch_of(STEPS, terminateds=None, truncateds=None, dones=[x[4] for x in STEPS])
    ),
    "policies": json_lines({"type": "MultiAgentBatch", "policy_batches": {"p": batch_of(STEPS)}}),
    "indented list": json.dumps([batch_of(STEPS[:7]), batch_of(STEPS[7:])], indent=2),
    "Windows": codecs.BOM_UTF8 + json_lines(batch_of(STEPS)).encode() + b"\r\n\r\n",
    "PowerShell": json_lines(batch_of(STEPS)).encode("utf-16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rllib_json_in_any_layout_gives_the_same_episodes(layout, own, tmp_path):
    assert are_same(read(tmp_path, LAYOUTS[layout], *SPACES), pl.read_episodes(own))


@pytest.mark.parametrize("steps", [1, 25])
@pytest.mark.parametrize("action", [1, [0.5], [0.5, -0.25], {"a": 1, "b": [0.5]}])
def test_one_step_a_line_gives_the_spaces_and_time_limits_of_a_batch(action, steps, tmp_path):
    batch = batch_of(STEPS[:steps], actions=[action] * steps)
    batch["infos"] = [{"TimeLimit.truncated": n == 9} for n in range(steps)]
    lines, whole = (read(tmp_path, write(batch)) for write in (step_lines, json_lines))
    assert (lines.spec, lines.observation_space.shape) == (whole.spec, (2,))
    assert are_same(lines, whole)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_rllib_json_is_read_in_each_encoding(encoding, tmp_path):
    groups = {"café": batch_of(STEPS), "other": batch_of(STEPS[:1])}
    data = json.dumps({"policy_batches": groups}, ensure_ascii=False).encode(encoding)
    assert read(tmp_path, data, *SPACES, name="renamed", policy="café").steps == 25


TORQUE = SPACES[0], spaces.Box(-2, 2, (1,))


def torques(*values, **columns):
    return json_lines(batch_of(STEPS[: len(values)], actions=[[x] for x in values], **columns))


def test_normalised_actions_are_scaled_only_where_rllib_scales_them(tmp_path):
    space = spaces.Dict(
        bounded=spaces.Box(100, 200, (1,)),
        choice=spaces.Discrete(3),
        half=spaces.Box(5, np.inf, (1,)),
    )
    chosen = [{"bounded": [x], "choice": 2, "half": [7.0]} for x in (0.5, -1.0, 9.0) * 4]
    data = json_lines(batch_of(STEPS[:10], actions=chosen[:10]))
    actions = read(tmp_path, data, SPACES[0], space, actions_in_input_normalized=True).actions
    assert actions["continuous"][1:4].tolist() == [[0.5, 1], [-1, 1], [1, 1]]
    assert actions["discrete"][1:4, 0].tolist() == [2, 2, 2]


def test_normalised_actions_with_no_env_have_unit_bounds(tmp_path):
    episodes = read(tmp_path, torques(0.25, 3), actions_in_input_normalized=True)
    assert (episodes.action_space.low, episodes.action_space.high) == ((-1,), (1,))
    assert episodes.actions["continuous"][1:, 0].tolist() == [0.25, 1]


UNITS = {  # The file, the spaces, the option, the first action on [-1, 1], and whether it warns.
    "either would fit": (torques(0.5, -1), TORQUE, None, 0.25, True),
    "beyond both": (torques(0.5, 2.5), TORQUE, None, 0.25, True),
    "a policy's samples": (torques(0.5, 1.5, action_logp=[0, 0]), TORQUE, None, 0.25, True),
    "only the env's fit": (torques(0.5, 1.5), TORQUE, None, 0.25, False),
    "they agree": (torques(0.5, -1), (SPACES[0], spaces.Box(-1, 1, (1,))), None, 0.5, False),
    "no env": (torques(0.25, -0.5), (), None, 0.5, False),
    "said to be the env's": (torques(0.5, -1), TORQUE, False, 0.25, False),
    "said to be normalised": (torques(0.5, 1.5), TORQUE, True, 0.5, False),
}


@pytest.mark.parametrize("case", UNITS)
def test_the_units_of_rllib_actions_are_never_guessed_silently(case, tmp_path):
    data, known, option, first, warns = UNITS[case]
    (tmp_path / "a.json").write_text(data)
    (tmp_path / "b.json").write_text(data)
    with warnings.catch_warnings(record=True, action="always") as caught:
        episodes = pl.read_episodes(tmp_path, *known, actions_in_input_normalized=option)
    assert episodes.actions["continuous"][1, 0] == first
    assert [x.filename for x in caught] == [__file__] * warns
    assert all("a.json (and 1 more): Its actions are read in" in str(x.message) for x in caught)


def test_interleaved_rllib_episodes_time_limits_and_flattened_observations(tmp_path):
    hot = np.eye(3).tolist()
    batch = {
        "eps_id": [2**62, 7, 2**62],
        "obs": [[*hot[0], 0.5], [*hot[2], 9], [*hot[1], 1.5]],
        "new_obs": [[*hot[1], 1.5], [*hot[2], 8], [*hot[2], 2.5]],
        "actions": [1, 0, 1],
        "rewards": [1, 10, 2],
        "dones": [False, True, True],
        "infos": [{}, {}, {"TimeLimit.truncated": True}],
    }
    seen = spaces.Dict(a=spaces.Discrete(3, start=4), b=spaces.Box(0, 9, (1,)))
    episodes = read(tmp_path, json_lines(batch), seen, spaces.Discrete(2))
    assert (episodes.rows["obs.a"].tolist(), episodes.returns) == ([4, 5, 6, 6, 6], [3, 10])
    assert episodes.rows["status"][[2, 4]].tolist() == [Status.TRUNCATED, Status.TERMINATED]


def test_only_the_named_policys_steps_are_read(tmp_path):
    cat, mouse = (batch_of(STEPS[:1], rewards=[x]) for x in (4, -4))
    lines = json_lines(*({"policy_batches": x} for x in ({"mouse": mouse}, {"cat": cat})))
    assert read(tmp_path, lines, *SPACES, policy="cat").returns == [4]


def test_a_damaged_file_in_a_folder_is_refused_whatever_its_name(own, tmp_path):
    (tmp_path / "a.rec").write_bytes(own.read_bytes())
    assert pl.read_episodes([tmp_path, tmp_path / "a.rec"]).steps == 25
    (tmp_path / "b.rec").write_bytes(own.read_bytes()[:-1])
    with pytest.raises(pl.InputError, match=r"b\.rec is damaged"):
        pl.read_episodes(tmp_path)


def test_guessed_bounds_are_round_and_fit_an_env_of_doubles(tmp_path):
    episodes = read(tmp_path, json_lines(batch_of(STEPS[:2], actions=[[-1.997], [1.2]])))
    doubles = spaces.Box(-9, 9, (2,), np.float64), spaces.Box(-2, 2, (1,), np.float64)
    assert episodes.spec.has_spaces_of(Spec.from_spaces(*doubles))


def test_whole_floats_are_not_guessed_to_be_continuous_silently(tmp_path):
    data = json_lines(batch_of(STEPS[:2], actions=[0.0, 1.0]))
    with pytest.warns(UserWarning, match="whole numbers written as floats"):
        read(tmp_path, data)
    chosen = read(tmp_path, data, SPACES[0], spaces.Discrete(2)).actions["discrete"]
    assert chosen[1:, 0].tolist() == [0, 1]


def test_without_spaces_they_are_guessed_from_all_of_a_folder(tmp_path):
    (tmp_path / "0.json").write_text(json_lines(batch_of(STEPS[:2], actions=[0, 1])))
    (tmp_path / "1.json").write_text(json_lines(batch_of(STEPS[:2], actions=[0, 3])))
    for name in "2.json", "1.json.meta", ".DS_Store":
        (tmp_path / name).touch()
    episodes = pl.read_episodes(tmp_path)
    assert (episodes.steps, str(episodes.action_space)) == (4, "Discrete(4)")


def test_a_unity_step_takes_its_action_from_the_record_after_it(tmp_path):
    png = fake_game.png(*np.arange(12).reshape(3, 2, 2))
    episodes = read(tmp_path, recordings.unity_demo(RECORDS, png=png), name="renamed")
    agent = pl.BC(hidden=[], cnn="none").build(episodes.observation_space, episodes.action_space)
    buffer = pl.Buffer(10)
    buffer.add_episodes(episodes)
    buffer.attach(agent)
    steps = buffer.transitions(buffer.take_new())
    assert steps.obs["obs.0"][:, 0].tolist() == [0, 1, 3]
    assert (steps.continuous.ravel().tolist(), steps.discrete.ravel().tolist()) == (
        [0.5, -1, 0.25],
        [2, 1, 2],
    )
    assert (steps.reward.ravel().tolist(), steps.terminated.tolist()) == ([1, 2, 4], [0, 1, 0])
    assert steps.obs["obs.1"][0].ravel().tolist() == list(range(12))


def steps_of(episodes):
    """(obs, choices allowed, action, reward, next obs, status) for each step."""
    rows, actions = episodes.rows, episodes.actions["discrete"][:, 0]
    obs, allowed = rows["obs"][:, 0], rows["mask"].sum(axis=1)
    return [
        (obs[n - 1], allowed[n - 1], actions[n], rows["reward"][n, 0], obs[n], rows["status"][n])
        for n in np.flatnonzero(rows["status"] != Status.FIRST)
    ]


@pytest.mark.parametrize(
    ("actions", "agent"),
    [([1, 2, 3, 4, 5, None], 59), ([0, 1, 2, 3, 4, 5], -59)],
    ids=["converted", "recorder before 0.14"],
)
def test_an_old_unity_done_record_ends_one_episode_and_begins_the_next(actions, agent, tmp_path):
    infos = [
        (10, 0, 0, 0),
        (11, 1, 0, 0),
        (20, 2, 1, 0),
        (30, 3, 1, 1),
        (31, 4, 0, 0),
        (32, 5, 0, 0),
    ]
    records = [([obs], *rest, x, x) for (obs, *rest), x in zip(infos, actions, strict=True)]
    masks = [np.arange(7) <= n + 1 for n in range(6)]
    data = recordings.unity_demo(records, branches=(7,), ids=[agent] * 6, masks=masks)
    assert steps_of(read(tmp_path, data)) == [
        (10, 2, 1, 1, 11, Status.MIDDLE),
        (11, 3, 2, 2, 11, Status.TERMINATED),
        (20, 4, 3, 3, 20, Status.TRUNCATED),
        (30, 5, 4, 4, 31, Status.MIDDLE),
        (31, 6, 5, 5, 32, Status.TRUNCATED),
    ]


def test_a_new_unity_id_begins_an_episode_though_no_record_is_done(tmp_path):
    records = [([n], n, False, False, 0, n % 3) for n in range(4)]
    episodes = read(tmp_path, recordings.unity_demo(records, ids=[1, 1, 2, 2]))
    assert episodes.returns == [1, 3]


def test_a_unity_file_that_shows_no_layout_is_read_as_the_recorders_with_a_warning(tmp_path):
    records = [(*record[:4], 0.5, 1) for record in RECORDS]
    with pytest.warns(UserWarning, match=r"a.json: An episode begins with an action that is not"):
        assert read(tmp_path, recordings.unity_demo(records)).returns == [3, 4]
    with warnings.catch_warnings(action="error"):
        # Recording began within an episode. Then, an action was left over from the last episode.
        read(tmp_path, recordings.unity_demo([records[0], *RECORDS[1:]]))
        stale = [*RECORDS[:3], (*RECORDS[3][:4], *RECORDS[2][4:]), RECORDS[4]]
        read(tmp_path, recordings.unity_demo(stale, ids=[1, 1, 1, 2, 2]))


def test_a_unity_sensor_of_size_0_is_left_out(tmp_path):
    records, png = [([], *record[1:]) for record in RECORDS], fake_game.png(*np.ones((3, 2, 2)))
    episodes = read(tmp_path, recordings.unity_demo(records, png=png))
    assert (episodes.observation_space.shape, episodes.returns) == ((3, 2, 2), [3, 4])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("hide", [list, np.array], ids=["bare", "in an array"])
def test_nothing_in_a_packed_column_is_run(hide, tmp_path):
    column = pack(hide([Trap(tmp_path / "sprung")]))
    with pytest.raises(pl.InputError, match=r"a.json:1: obs is a pickle that asks for '_?io.open'"):
        read(tmp_path, json_lines(batch_of(STEPS, obs=column)), *SPACES)
    assert not (tmp_path / "sprung").exists()


def billion_laughs():
    value = [0.0] * 10
    for _ in range(6):
        value = [value] * 100
    return value


GOOD = json_lines(batch_of(STEPS))
REFUSALS = {
    r"a.json:2, column .*cut short": GOOD + GOOD[:-40],
    r"a.json:2: each of obs has shape \(3,\), and \(2,\)": GOOD
    + json_lines(batch_of(STEPS[:1], obs=[[1, 2, 3]])),
    r":1: actions has 1 rows, and rewards 25": json_lines(batch_of(STEPS, actions=[[1]])),
    r":1: rewards is not finite in row 2": json_lines(batch_of(STEPS[:2], rewards=[1, np.nan])),
    r":1: most actions are far outside Box": json_lines(batch_of(STEPS, actions=[[0.5]] * 25)),
    r":1: most actions are .*set actions_in_input_normalized": step_lines(
        batch_of(STEPS, actions=[[0.5]] * 25)
    ),
    r"a.json holds no observations: every sensor in it has size 0": recordings.unity_demo(
        [([], *record[1:]) for record in RECORDS]
    ),
    r"a.json: record 2 has no action": recordings.unity_demo(
        [RECORDS[0], ([1, 0], 1, False, False, None, None), *RECORDS[2:]]
    ),
    r":1: obs is text, but not a valid": json_lines(batch_of(STEPS, obs="hello")),
    r":1: obs is cut short": json_lines(batch_of(STEPS, obs=packed_batch(STEPS)["obs"][:-24])),
    r":1: obs holds objects": json_lines(batch_of(STEPS, obs=pack(np.array(["a"])))),
    r":1: obs .*expands far beyond": json_lines(batch_of(STEPS, obs=pack(billion_laughs()))),
    r":1 is not one of RLlib's batches: it has no obs, new_obs": '{"name": "a"}',
    r"json has several policies": json_lines(
        {"policy_batches": dict.fromkeys("ab", batch_of(STEPS))}
    ),
    r"is a zip archive": b"PK\3\4" + bytes(99),
    r"is not an episode file": pickle.dumps(STEPS),
    r"holds no step": "",
    r"a.json has actions of Tuple": recordings.unity_demo(RECORDS),
    r"a.json, in record 5 of 5 at byte \d+: The file is cut short": recordings.unity_demo(RECORDS)[
        :-20
    ],
    r"impossible number of actions": recordings.unity_demo(RECORDS, branches=[2**30]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(message, tmp_path):
    with pytest.raises(pl.InputError, match=message):
        read(tmp_path, REFUSALS[message], *SPACES)


def test_own_files_that_are_cut_short_foreign_or_of_another_env_are_refused(own, tmp_path):
    size = own.stat().st_size
    with pytest.raises(pl.InputError, match=f"ends at byte {size - 9:,} of {size:,}"):
        read(tmp_path, own.read_bytes()[:-9])
    with pytest.raises(pl.InputError, match=r"play.episodes has observations .*\(4,\)"):
        pl.read_episodes(own, gym.make("CartPole-v1").observation_space, SPACES[1])
    pl.BC().build(*SPACES).save(tmp_path / "agent")
    with pytest.raises(pl.InputError, match="holds an agent"):
        pl.read_episodes(tmp_path / "agent")


def test_the_limits_are_held_before_the_memory_is_spent(tmp_path, monkeypatch):
    with (tmp_path / "huge.json").open("wb") as file:
        file.write(b'{"obs"' + b" " * 99)
        file.truncate(json_files.MAX_FILE_BYTES + 1)
    with pytest.raises(pl.InputError, match="over the limit of 256 MiB"):
        pl.read_episodes(tmp_path / "huge.json")
    monkeypatch.setattr(unpickling, "MAX_BYTES", 2**21)
    with pytest.raises(pl.InputError, match="obs unpacks to over the limit"):
        read(tmp_path, json_lines(batch_of(STEPS, obs=pack(bytes(2**25)))), *SPACES)


COSTLY_PICKLES = {
    "a large memo index": b"\x80\x04Nr" + (2**25).to_bytes(4, "little") + b".",
    "a key of shared tuples": b"\x80\x04})" + b"q\0h\0\x86" * 40 + b"Ns.",
}


@pytest.mark.parametrize("kind", COSTLY_PICKLES)
def test_a_small_pickle_cannot_take_much_memory_or_time(kind):
    tracemalloc.start()
    try:
        with pytest.raises(unpickling.PackingError, match="does not hold plain arrays"):
            unpickling.unpack(pack(COSTLY_PICKLES[kind]))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


DAMAGE = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.sampled_from([0, 1, 1, 1, 8, 10**6]),
        st.binary(max_size=6)
        | st.sampled_from([b"\xff\xff\xff\x7f", b"[]", b"null", b"1e999", b"-"]),
    ),
    min_size=1,
    max_size=3,
)


def damaged(data, changes):
    for place, removed, inserted in changes:
        at = int(place * len(data))
        data = data[:at] + inserted[: removed or None] + data[at + removed :]
    return data


@pytest.mark.parametrize("kind", ["own", "unity", "json", "packed", "pickle"])
@pytest.mark.filterwarnings("ignore:.*(Its actions are|An episode begins with)")
@settings(max_examples=150)
@given(changes=DAMAGE, has_spaces=st.booleans())
def test_any_damage_gives_valid_episodes_or_a_refusal_by_name(kind, own, changes, has_spaces):
    if kind == "pickle":
        column = damaged(pickle.dumps(np.array([step[0] for step in STEPS[:2]]), 4), changes)
        data = json_lines(batch_of(STEPS[:2], obs=pack(column)))
    else:
        valid = {
            "own": own.read_bytes(),
            "unity": recordings.unity_demo(RECORDS, png=fake_game.png(*np.ones((3, 2, 2)))),
            "json": json_lines(batch_of(STEPS[:2])).encode(),
            "packed": json_lines(packed_batch(STEPS[:2])).encode(),
        }
        data = damaged(valid[kind], changes)
    known, refusal = SPACES if has_spaces and kind != "unity" else (), None
    tracemalloc.start()
    try:
        episodes = read(own.parent, data, *known, name="damaged")
    except pl.InputError as error:
        refusal = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**25
    if refusal is None:
        assert episodes.steps
        assert episodes.first_invalid_row() is None
        assert kind != "own" or are_same(episodes, pl.read_episodes(own))
    else:
        assert str(own.parent / "damaged") in refusal
