"""Reads RLlib's JSON. A line is one step, or a batch of columns that may be packed as pickles."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.core.codecs import ActionCodec
from paceline.core.rows import Array, Records, Status
from paceline.core.spaces import Space
from paceline.core.specs import Spec
from paceline.datasets import columns, json_files, unpickling
from paceline.datasets.columns import ColumnError
from paceline.datasets.options import ReadOptions
from paceline.errors import InputError
from paceline.replay import recording
from paceline.replay.recording import Recording

_SEPARATORS = re.compile(r"[\s,\[\]\ufeff\x1a]*")  # So that a list of batches is read as well.
_REQUIRED = "obs", "new_obs", "actions", "rewards"
_POLICY_OUTPUTS = {"action_dist_inputs", "action_logp", "action_prob"}
_ADVICE = "Use a valid recording of the same env."
_MIN_ROWS_TO_JUDGE = 10
_UNITS_KEY = "actions_in_input_normalized"


class JsonBatch(NamedTuple):
    place: str
    """Its "file:line", for messages."""
    columns: Mapping[str, Any]

    @property
    def done_column(self) -> str:
        return "terminateds" if "terminateds" in self.columns else "dones"

    @property
    def is_one_step(self) -> bool:
        """Whether the values lack the batch axis, as Ray Data writes them."""
        names = "rewards", self.done_column
        return all(isinstance(self.columns[name], int | float) for name in names)

    def plain(self, name: str) -> Any:
        """[count], not unpacked, for a column that may hold text."""
        return [self.columns.get(name)] if self.is_one_step else self.columns.get(name)

    def column(self, name: str) -> Any:
        """[count, ...], with whatever is packed in it unpacked."""
        try:
            values = _unpacked(self.columns[name], depth=4)
        except unpickling.PackingError as error:
            raise ColumnError(f"{name} {error}") from None
        return [values] if self.is_one_step else values

    def numbers(self, name: str, count: int) -> Array:
        """[count], zeros if there is no such column."""
        if name not in self.columns:
            return np.zeros(count)
        return columns.shaped(name, self.column(name), count, ())


def read(path: Path, spec: Spec | None, options: ReadOptions) -> Recording | None:
    if (spec := spec or guess_spec([path], options)) is None:
        return None
    parts, size, first_place, is_from_policy = [], 0, "", False
    episodes: dict[tuple[Any, Any], int] = {}
    for batch in _batches(path, options.policy):
        with _at(batch.place):
            parts.append(_steps(batch, spec, episodes))
        if (size := size + parts[-1][0].nbytes) > 2 * recording.MAX_BYTES:
            raise recording.too_large(str(path))
        first_place = first_place or batch.place
        is_from_policy |= not _POLICY_OUTPUTS.isdisjoint(batch.columns)
    if not parts:
        return None  # A worker that had sampled nothing.
    rows, *chosen = (np.concatenate(x) for x in zip(*parts, strict=True))
    with _at(first_place):  # The units are judged from the whole file, as a line may be one step.
        actions = _actions(chosen, spec, options.actions_normalized)
    warning = _units_warning(chosen, spec.actions, is_from_policy)
    if warning and options.actions_normalized is None:
        options.warn(str(path), warning)
    order = np.argsort(rows["env"][:, 0], kind="stable")
    rows, actions = rows[order], actions[order]
    # Drop a step's obs row if it repeats the new_obs row of the step before, in the same episode.
    is_repeat = rows["env"][1:, 0] == rows["env"][:-1, 1]
    is_repeat &= rows["status"][:-1, 1] == Status.MIDDLE
    for name in spec.inputs:
        are_equal = rows[name][1:, 0] == rows[name][:-1, 1]
        is_repeat &= are_equal.all(axis=tuple(range(1, are_equal.ndim)))
    kept = np.ones(rows.shape, np.bool_)
    kept[1:, 0] = ~is_repeat
    return Recording.of(spec, rows[kept], actions[kept], str(path))


def guess_spec(paths: Sequence[Path], options: ReadOptions) -> Spec | None:
    """Observations are assumed to be Boxes. The actions' bounds cover all the actions seen."""
    observations, actions, are_whole = None, None, True
    for batch in (batch for path in paths for batch in _batches(path, options.policy)):
        with _at(batch.place):
            observations = observations or columns.guess_space(batch.column("obs"), None, False)
            actions = columns.guess_space(chosen := batch.column("actions"), actions, True)
            are_whole = are_whole and columns.are_whole(chosen)
    if observations is None or actions is None:
        return None
    if options.actions_normalized:
        return Spec(observations, columns.with_unit_bounds(actions))
    if are_whole and actions.kind == "Box":
        options.warn(
            str(paths[0]),
            "Its actions are whole numbers written as floats, such as 1.0, and are read as "
            "continuous. If they are discrete, give the env or its spaces.",
        )
    return Spec(observations, actions)


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    """Raise a ColumnError as an InputError that starts with `place`."""
    try:
        yield
    except ColumnError as error:
        raise InputError(f"{place}: {error}. {_ADVICE}") from None


def _actions(chosen: list[Array], spec: Spec, are_normalized: bool | None) -> Records:
    """[steps, 2], to match `_steps`. Each action is stored with the row that it leads to."""
    leaves = zip(chosen, spec.actions.leaves(), strict=True)
    arrays = [_in_env_units(x, leaf, are_normalized) for x, (_, leaf) in leaves]
    actions = np.zeros((len(arrays[0]), 2), spec.action_dtype)
    continuous, discrete = ActionCodec.of(spec).from_leaves(arrays)
    actions["continuous"][:, 1], actions["discrete"][:, 1] = continuous, discrete
    return actions


def _steps(batch: JsonBatch, spec: Spec, episodes: dict[Any, int]) -> tuple[Array, ...]:
    """Returns the rows, and then each array of the action as in the file, [steps, *shape].

    The rows are [steps, 2]: for obs, and for new_obs. Their "env" is a number for the episode.
    """
    rewards = columns.numeric("rewards", batch.column("rewards")).ravel()
    if not (count := len(rewards)):
        raise ColumnError("rewards is empty")
    rows = recording.blank(spec, 2 * count, batch.place)[0].reshape(count, 2)
    for at, name in enumerate(("obs", "new_obs")):
        arrays = columns.leaves(name, batch.column(name), spec.observations, count)
        for key, x in zip(spec.inputs, arrays, strict=True):
            rows[key][:, at] = x
    mask = spec.inputs.get("obs.action_mask")
    if mask is not None and mask.size == sum(spec.branches):
        rows["mask"] = rows["obs.action_mask"].reshape(count, 2, -1) > 0
    chosen = columns.leaves("actions", batch.column("actions"), spec.actions, count)
    timed_out = _timed_out(batch.plain("infos"), count)
    terminated = (batch.numbers(batch.done_column, count) != 0) & ~timed_out
    truncated = (batch.numbers("truncateds", count) != 0) | timed_out
    endings = [Status.TERMINATED, Status.TRUNCATED]
    rows["status"][:, 1] = np.select([terminated, truncated], endings, Status.MIDDLE)
    rows["reward"][:, 1, 0] = columns.as_floats("rewards", rewards)
    ids = zip(*(_labels(batch, name, count) for name in ("eps_id", "agent_index")), strict=True)
    rows["env"] = np.array([episodes.setdefault(key, len(episodes)) for key in ids])[:, None]
    return rows, *chosen


def _labels(batch: JsonBatch, name: str, count: int) -> list[Any]:
    values = batch.plain(name)
    if isinstance(values, list) and len(values) == count and all(type(x) is str for x in values):
        return values
    return list(batch.numbers(name, count).tolist())


def _timed_out(infos: Any, count: int) -> Array:
    """[count]. Old files have only `dones`, and mark truncation in `infos`."""
    if not isinstance(infos, list) or len(infos) != count:
        return np.zeros(count, np.bool_)
    return np.array([isinstance(x, dict) and x.get("TimeLimit.truncated") is True for x in infos])


def _unpacked(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return unpickling.unpack(value)
    if isinstance(value, dict) and depth:
        return {key: _unpacked(item, depth - 1) for key, item in value.items()}
    if not (isinstance(value, list) and value and isinstance(value[0], str)):
        return value
    cells, size = [], 0
    for cell in value:
        cells.append(columns.numeric("a packed row", unpickling.unpack(str(cell))))
        if (size := size + cells[-1].nbytes) > unpickling.MAX_BYTES:
            raise unpickling.PackingError("unpacks to over the limit of 1 GiB")
    return cells


def _batches(path: Path, policy: str | None) -> Iterator[JsonBatch]:
    """The batches of `policy`, or of the file's only policy."""
    whole = json_files.read_text(path)
    found = (_by_policy(x) for _, x in _documents(path, whole)) if "policy_batches" in whole else ()
    names = list(dict.fromkeys(name for group in found for name in group or ()))
    if len(names) > 1 and policy not in names:
        listed = ", ".join(names)[:200]
        raise InputError(f"{path} has several policies. Give yours the name of one: {listed}.")
    for place, batch in _documents(path, whole):
        if (group := _by_policy(batch)) is not None:
            batch = group.get(policy if policy in names else next(iter(names), ""), {"rewards": []})
        if not isinstance(batch, dict):
            raise InputError(f"{place} is JSON, but not one of RLlib's batches. {_ADVICE}")
        if batch.get("rewards") == []:
            continue
        missing = [name for name in _REQUIRED if name not in batch]
        if not batch.keys() & {"terminateds", "dones"}:
            missing.append("terminateds (or dones)")
        if listed := ", ".join(missing):
            raise InputError(f"{place} is not one of RLlib's batches: it has no {listed}.")
        yield JsonBatch(place, batch)


def _by_policy(batch: Any) -> dict[str, Any] | None:
    group = batch.get("policy_batches") if isinstance(batch, dict) else None
    return group if isinstance(group, dict) else None


def _documents(path: Path, whole: str) -> Iterator[tuple[str, Any]]:
    """Each JSON object with its "file:line", however the file has been laid out."""
    decoder, line, at, counted = json.JSONDecoder(), 1, 0, 0
    while (at := _SEPARATORS.match(whole, at).end()) < len(whole):  # type: ignore[union-attr]
        line, counted = line + whole.count("\n", counted, at), at
        try:
            document, at = decoder.raw_decode(whole, at)
        except json.JSONDecodeError as error:
            is_cut = not whole[error.pos :].strip().count("\n") and not whole.rstrip().endswith("}")
            cause = "the file is cut short" if is_cut else f"this is not JSON ({error.msg})"
            place = f"{path}:{error.lineno}, column {error.colno:,}"
            raise InputError(f"{place}: {cause}. Remove that line.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}:{line} is not one of RLlib's batches. {_ADVICE}") from None
        yield f"{path}:{line}", document


def _in_env_units(actions: Array, leaf: Space, are_normalized: bool | None) -> Array:
    """`actions` is [steps, *leaf.shape], for the whole of a file, which does not state its units.

    A policy with RLlib's default `normalize_actions` writes actions normalised to [-1, 1], before
    clipping, and a script usually writes them in the env's units.
    """
    if leaf.kind != "Box" or not leaf.low:
        return actions
    flat = actions.reshape(len(actions), -1)
    low, high = np.array(leaf.low), np.array(leaf.high)
    if are_normalized:  # No range check: a Gaussian policy's samples may lie far beyond [-1, 1].
        if _is_scaled(leaf):
            flat = low + (flat.astype(np.float64) + 1) * (high - low) / 2
        return flat.reshape(actions.shape)
    slack = (high - low) / 2  # RLlib stores actions before it clips them.
    is_far = (flat < low - slack) | (flat > high + slack)
    if len(flat) >= _MIN_ROWS_TO_JUDGE and is_far.mean() > 0.5:
        hint = f" (set {_UNITS_KEY} if they are normalised to [-1, 1])" if _is_scaled(leaf) else ""
        raise ColumnError(f"most actions are far outside {leaf}{hint}")
    return actions


def _units_warning(arrays: list[Array], space: Space, is_from_policy: bool) -> str | None:
    """A warning that the units are in doubt, or None if they are certain or make no difference.

    Normalised actions exceed [-1, 1] only as a policy's unclipped samples. So if a file holds no
    policy outputs, actions beyond [-1, 1] and within the env's bounds must be in the env's units.
    """
    leaves = zip(arrays, space.leaves(), strict=True)
    scaled = [(x.reshape(len(x), -1), leaf) for x, (_, leaf) in leaves if _is_scaled(leaf)]
    exceeds_one = any((np.abs(x) > 1).any() for x, _ in scaled)
    fits = all((x == x.clip(*np.array([s.low, s.high], np.float32))).all() for x, s in scaled)
    if not scaled or (exceeds_one and fits and not is_from_policy):
        return None
    return (
        f"Its actions are read in the env's units, as {space}, but they may be normalised to "
        f"[-1, 1], as RLlib's PPO and SAC write them. Set {_UNITS_KEY} to true if they are, or "
        "to false if not."
    )


def _is_scaled(leaf: Space) -> bool:
    """Whether normalising changes it. RLlib scales only a float Box with all its bounds finite."""
    is_bounded = bool(leaf.low) and bool(np.isfinite([leaf.low, leaf.high]).all())
    is_unit = {*leaf.low} == {-1} and {*leaf.high} == {1}
    return leaf.kind == "Box" and leaf.dtype.startswith("float") and is_bounded and not is_unit
