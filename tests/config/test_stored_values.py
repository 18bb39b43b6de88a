"""What a run stores comes back exactly, or is refused before training."""

import collections
import shutil
from pathlib import Path
from typing import Any

import helpers
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import parts
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

import paceline as pl
from paceline.config.resolving import resolve
from paceline.core import archive
from paceline.runs.folder import RunFolder
from paceline.settings import stored, text

Point = collections.namedtuple("Point", "x y")
AWKWARD_TEXT = st.sampled_from(
    [
        *("no", "On", "null", "~", "1", "1e3", "0x1F", "1_000", "2024-01-02", "<<", "=", ".inf"),
        *("a: b", "a #b", " a", "a ", "a:", "- a", "a\n\n b\r\n", "\x85", "\ud800", "word " * 300),
        *("\u201ca\u201d", "it \u2018is\u2019", "a\u00a0b", "\u3000", "a\u200bb", "\ufeff", "true"),
    ]
)
TEXTS = st.text() | AWKWARD_TEXT
NUMPY_SCALARS = st.sampled_from("?bBhiqQefdU").flatmap(lambda x: np_st.from_dtype(np.dtype(x)))
SCALARS = st.none() | st.booleans() | st.integers() | TEXTS | st.binary(max_size=80)
KEYS = st.recursive(SCALARS | st.floats(allow_nan=False), lambda x: st.tuples(x, x), max_leaves=3)
LONG_LISTS = (SCALARS | st.floats()).map(lambda item: ["x" * 2000, [item], {"key": item}])
SETS = st.sets(KEYS, max_size=3) | st.frozensets(KEYS, max_size=3)
VALUES = st.recursive(
    SCALARS | st.floats() | NUMPY_SCALARS | TEXTS.map(Path) | SETS | LONG_LISTS,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=4)
        | st.dictionaries(KEYS, inner, max_size=4).map(collections.OrderedDict)
        | st.dictionaries(KEYS, st.integers(), max_size=2).map(collections.Counter)
        | st.dictionaries(KEYS, inner, max_size=2).map(lambda x: collections.defaultdict(list, x))
        | st.builds(Point, inner, inner)
    ),
    max_leaves=6,
)
EXTRA_DTYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.longdouble]


def exactly(value):
    """Equal only for values of the same types and order. NaN equals itself."""
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), exactly(list(value.items()))
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "_fields", ()), list(map(exactly, value))
    return getattr(value, "dtype", type(value)), repr(value)


class Remembering(toys.Constant):
    """Pays `score(data)` at each of its five steps."""

    def __init__(self, data, score="len(data)"):
        super().__init__(reward=float(eval(score)))


@given(st.dictionaries(TEXTS, VALUES, max_size=3))
@pytest.mark.slow
def test_env_arguments_come_back_from_config_yaml(tmp_path_factory, kwargs):
    folder = RunFolder(tmp_path_factory.getbasetemp())
    folder.write_config(resolve("X", None, {"env_kwargs": kwargs, "preset": False}).to_config())
    resumed = resolve(None, None, {}, stored=folder.read_config())
    repeated = resolve(None, None, {}, config=folder.config)
    assert exactly(resumed.source.kwargs) == exactly(repeated.source.kwargs) == exactly(kwargs)
    assert not resolve(None, None, {"env_kwargs": kwargs}, stored=folder.read_config()).warnings


@settings(max_examples=200)
@given(
    np_st.nested_dtypes(max_leaves=3) | st.sampled_from(EXTRA_DTYPES).map(np.dtype),
    np_st.array_shapes(min_dims=0, min_side=0, max_side=3),
    st.booleans(),
)
def test_arrays_of_every_dtype_come_back_from_a_checkpoint(tmp_path_factory, dtype, shape, flip):
    count, path = int(np.prod(shape)), tmp_path_factory.getbasetemp() / "arrays"
    data = np.random.default_rng(0).integers(0, 2, count * dtype.itemsize, np.uint8)
    array = np.ndarray(shape, dtype, data)
    array = array.T if flip else array
    archive.write(path, archive.Archive({}, {"x": array, "odd": np.zeros(3, np.uint8)}))
    back = archive.read(path).arrays["x"]
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.slow
def test_tuple_keys_and_a_large_list_reach_the_env_in_every_tool(out):
    data = {(0, 5): [[2] * 150] * 150}
    kwargs = {"data": data, "score": "data.get((0, 5), [[0]])[-1][-1]"}
    assert helpers.train(Remembering, env_kwargs=kwargs, out=out).summary["return_mean"] == 10
    assert pl.evaluate(out, episodes=1, workers=0).returns == [10]
    pl.set(out, lr=0.5)
    assert pl.report(out, out=out / "report.html").exists()
    assert pl.train(out=out, resume=True, steps=1500, progress=False).summary["return_mean"] == 10


def test_a_first_release_config_is_read_as_it_was_meant(out):
    """That release wrote such text without quotes, lists in full, and any key as text."""
    out.mkdir()
    kwargs = {"word": "no", "text": "\u201ca\u00a0b\u201d", "grid": [0] * 21_000}
    config = resolve("X", None, {}).to_config() | {"env_kwargs": "KWARGS"}
    RunFolder(out).write_config(config)
    lines = f"\n  word: no\n  text: {kwargs['text']}\n  grid:\n" + "  - 0\n" * 21_000
    lines += "  pay:\n    (0, 5): 1\n  array: '<Python object: ndarray>'"
    path = out / "config.yaml"
    path.write_text(path.read_text().replace(" KWARGS", lines), encoding="utf-8")

    again = {"pay": {(0, 5): 1}, "array": np.ones(2)}
    resolved = resolve(None, None, {"env_kwargs": again}, stored=RunFolder(out).read_config())
    assert (resolved.source.kwargs, resolved.warnings) == (kwargs | again, ())
    assert resolved.to_config()["env_kwargs"]["pay"] == {(0, 5): 1}
    RunFolder(out).run_id()
    path.write_text(path.read_text("utf-8").replace("'<Python object: ndarray>'", "1"), "utf-8")
    assert resolve(None, None, {}, config=path).source.kwargs["word"] == "no"


@pytest.mark.slow
def test_an_env_file_is_found_in_a_folder_with_an_ideographic_space(tmp_path, out):
    (folder := tmp_path / "実験\u30001").mkdir()
    shutil.copy(toys.__file__, folder / "moved_toys.py")
    helpers.train(f"{folder}/moved_toys.py:Constant", out=out)
    assert pl.evaluate(out, episodes=1).returns == [5]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.array([[1.0, x]]),
        lambda x: np.array(["a", x], object),
        lambda x: pd.DataFrame({"price": [1.0, x], "name": ["a", "b"]}),
        lambda x: pd.DataFrame({f"column {x}": [1.0]}),
        lambda x: [{"inside": jnp.array([x])}],
        lambda x: Point(0, np.array([x])),
        lambda x: collections.defaultdict(lambda: 0, a=x),
    ],
    ids=["array", "objects", "cells", "columns", "nested", "named", "default"],
)
def test_a_resume_warns_of_other_data(out, make):
    out.mkdir()
    first = resolve("X", None, {"env_kwargs": {"data": make(1), "size": 3}})
    RunFolder(out).write_config(first.to_config())

    def resume(**kwargs):
        return resolve(None, None, {"env_kwargs": kwargs}, stored=RunFolder(out).read_config())

    assert (resume(data=make(1)).warnings, resume(data=make(1)).source.kwargs["size"]) == ((), 3)
    assert "argument data differs" in resume(data=make(2)).warnings[0]
    with pytest.raises(pl.InputError, match=r"could not store.*Give it again"):
        resume()


def test_a_fingerprint_is_the_same_in_another_process():
    source = "[{'b', 'a'}, pd.DataFrame({'k': ['x', 'y']}), np.eye(2), Path('a'), object(), len]"
    imports = "import numpy as np, pandas as pd; from pathlib import Path; import paceline.settings"
    program = f"{imports}.stored as s; print(s.fingerprint({source}))"
    assert helpers.run_python("-c", program).strip() == stored.fingerprint(eval(source))


def test_a_value_that_contains_itself_is_not_stored():
    loop = []
    loop.append(loop)
    assert len(stored.fingerprints(stored.storable(loop))) == 1


def test_env_params_keep_their_keys():
    given = {"pay": {"constant": {(0, 5): 1, 2: 3}}}
    assert resolve("X", None, {"env_params": given}).to_config()["env_params"] == given
    as_text = resolve("X", None, {"env_params": {"pay": {"constant": {"(0, 5)": 1, "2": 3}}}})
    assert not resolve(None, None, {"env_params": given}, stored=as_text.to_config()).warnings


class Keeping(parts.Tabular):
    """An own agent with one more array."""

    dtype: str = "bfloat16"
    anything: Any = None

    def create(self, spec, seed):
        agent = super().create(spec, seed)
        agent.arrays = lambda: {"table": agent.table, "more": np.array([1.5]).astype(self.dtype)}
        return agent


def test_an_own_agents_bfloat16_array_is_saved(out):
    pl.train(toys.Match, Keeping(), steps=64, out=out, progress=False)
    assert pl.load(out, algo=Keeping).steps == 64
    (last,) = out.glob("checkpoints/step-*")
    more = archive.read(last).arrays["policies/agent/more"]
    assert (more.dtype, more.tolist()) == (ml_dtypes.bfloat16, [1.5])


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (Keeping(dtype="object"), "more has dtype object"),
        (Keeping(anything={(0, 1): 2}), "anything would not come back"),
    ],
    ids=["array", "setting"],
)
def test_what_a_checkpoint_cannot_hold_is_refused_before_training(out, algo, message):
    with pytest.raises(pl.InputError, match=message):
        pl.train(toys.Match, algo, steps=64, out=out, progress=False)
    assert not out.exists()


def read(tmp_path, content):
    (path := tmp_path / "settings.yaml").write_bytes(content)
    return text.read_file(path).values


def test_one_stray_byte_alters_no_other_text(tmp_path):
    assert read(tmp_path, "a: café 実験\n".encode() + b"# it\x92s\n") == {"a": "café 実験"}
    assert read(tmp_path, "a: café €5".encode("cp1252")) == {"a": "café €5"}


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("実験\u30001/env.py:Maze", "実験\u30001/env.py:Maze"),
        ("a\u00a0b\u00a0# a comment", "a\u00a0b"),
        ("say \u201chi\u201d", "say \u201chi\u201d"),
        ("'say \u201chi\u201d\u200b'", "say \u201chi\u201d\u200b"),
        ("\u201ca:\u00a0b\u201d", "a:\u00a0b"),
        ("[1,\u00a02]\u200b\t", [1, 2]),
        ("|\n  S. \n  .G\t\n", "S. \n.G\t\n"),
    ],
    ids=range(7),
)
def test_typed_syntax_is_repaired_and_typed_text_is_kept(tmp_path, typed, value):
    assert read(tmp_path, f"key:\u00a0{typed}".encode()) == {"key": value}


def test_text_on_the_command_line_is_kept():
    value = "a\u00a0b \u201cc\u201d"
    pairs = text.read_pairs([f"x={value}", f"y=['{value}']"], "--env-arg")
    assert pairs == {"x": value, "y": [value]}


@pytest.mark.parametrize(
    "line", ["env_kwargs: {hard: no}", "env_params: {a: [On]}", "search: {env_kwargs.a: [yes]}"]
)
def test_yes_or_no_never_reaches_an_env_as_text_by_accident(tmp_path, line):
    with pytest.raises(pl.InputError, match=r"yaml:2: .*write true or false.*in quotes"):
        read(tmp_path, f"env: X\n{line}".encode())
    assert read(tmp_path, b"env_kwargs: {a: 'no'}") == {"env_kwargs": {"a": "no"}}
    with pytest.raises(pl.InputError, match="write true or false"):
        text.read_pairs(["options={hard: no}"], "--env-arg")


@pytest.mark.slow
@pytest.mark.parametrize("tool", [pl.export, pl.record])
def test_a_built_in_agent_imports_no_file_that_its_config_names_as_algo(tmp_path, out, tool):
    helpers.train(toys.Match, out=out)
    (tmp_path / "other.py").write_text("raise SystemError('imported')")
    config = out / "config.yaml"
    config.write_text(config.read_text().replace("algo: ppo", f"algo: {tmp_path}/other.py:PPO"))
    tool(out, tmp_path / "result.onnx")
    assert (tmp_path / "result.onnx").exists()
