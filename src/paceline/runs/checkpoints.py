"""The `checkpoints/` folder: one file for each checkpoint, and the replay blocks they share.

    step-000000050000.safetensors   the agents, the run's counters, and a list of replay blocks
    best.safetensors                the agent with the best score, without replay
    replay/START-STOP-HASH.safetensors

Every file appears whole or not at all, and a checkpoint appears after its blocks.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from paceline.core import archive, files
from paceline.core.archive import Archive, DamagedError
from paceline.core.rows import Segment, columns
from paceline.replay.buffer import Buffer
from paceline.replay.snapshots import Block, BufferSnapshot
from paceline.runs.folder import RunFolder

T = TypeVar("T")

_SUFFIX = ".safetensors"


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._written: dict[tuple[str, int, int], str] = {}  # By policy, and range of ids.

    @property
    def _replay(self) -> Path:
        return self._run.checkpoints / "replay"

    @property
    def best(self) -> Path:
        return self._run.checkpoints / f"best{_SUFFIX}"

    def steps(self) -> list[int]:
        """The steps at which a checkpoint exists, in order."""
        paths = self._run.checkpoints.glob(f"step-*{_SUFFIX}")
        numbers = (path.stem.removeprefix("step-") for path in paths)
        return sorted(int(number) for number in numbers if number.isdigit())

    def path(self, step: int) -> Path:
        return self._run.checkpoints / f"step-{step:012}{_SUFFIX}"

    def save(
        self,
        step: int,
        state: Archive,
        snapshots: Mapping[str, BufferSnapshot],
        keep: int,
        on_block: Callable[[], None],
    ) -> None:
        self._run.checkpoints.mkdir(exist_ok=True)
        header: dict[str, Any] = state.header | {"replay": {}}
        arrays, written = dict(state.arrays), {}
        for policy, snapshot in snapshots.items():
            names: list[str] = []
            header["replay"][policy] = {**snapshot.counters, "blocks": names}
            while snapshot.blocks:  # Popped, so that the buffer need not preserve what is done.
                block = snapshot.blocks.pop(0)
                names.append(self._save_block(policy, block))
                written[policy, block.start, block.stop] = names[-1]
                on_block()
            if snapshot.priorities is not None:
                arrays[f"priorities/{policy}"] = snapshot.priorities
        self._written = written
        archive.write(self.path(step), Archive(header, arrays))
        self._prune(keep)

    def save_best(self, state: Archive) -> None:
        self._run.checkpoints.mkdir(exist_ok=True)
        archive.write(self.best, state)

    def newest_undamaged(
        self, use: Callable[[Archive], T], warn: Callable[[str], None]
    ) -> T | None:
        """`use` applied to the newest checkpoint that proves undamaged. None if there are none."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return use(archive.read(self.path(step)))
            except DamagedError as error:
                if step == steps[0]:
                    raise DamagedError(
                        f"{error} No earlier checkpoint is left. Restore the file from a backup, "
                        "or start again with --force."
                    ) from None
                warn(f"{error} Falling back to the previous checkpoint.")
        return None

    def newest_header(self) -> dict[str, Any]:
        """Empty if there is none to be read."""
        with contextlib.suppress(DamagedError, IndexError):
            return archive.read_header(self.path(self.steps()[-1]))
        return {}

    def restore_buffer(
        self,
        state: Archive,
        policy: str,
        buffer: Buffer,
        blank: Segment,
        on_block: Callable[[], None],
    ) -> None:
        """`blank` gives the layout of the rows. Blocks are read one at a time."""
        replay = state.header.get("replay", {}).get(policy)
        if replay is not None:
            blocks = (self._read_block(name, blank, on_block) for name in replay["blocks"])
            buffer.restore(replay, blocks, state.arrays.get(f"priorities/{policy}"))
            self._written |= {(policy, *_id_range(name)): name for name in replay["blocks"]}

    def set_aside_after(self, step: float, reason: str = "damaged") -> None:
        """Rename the later checkpoints, so that they are not used and displace no new ones."""
        for later in self.steps():
            if later > step:
                files.move(self.path(later), self.path(later).with_suffix(f".{reason}"))

    def _save_block(self, policy: str, block: Block) -> str:
        name = self._written.get((policy, block.start, block.stop))
        if name is None or not (self._replay / name).exists():
            arrays = {key: np.ascontiguousarray(x) for key, x in _columns(block.read())}
            # With the hash in its name, a block cannot overwrite one from before a rollback.
            name = f"{block.start}-{block.stop}-{archive.digest(arrays)[:12]}{_SUFFIX}"
            self._replay.mkdir(exist_ok=True)
            archive.write(self._replay / name, Archive({}, arrays))
            self._written[policy, block.start, block.stop] = name
        return name

    def _read_block(self, name: str, blank: Segment, on_block: Callable[[], None]) -> Segment:
        on_block()
        arrays = archive.read(self._replay / Path(name).name).arrays
        block = Segment(*(np.zeros(len(arrays["rows/env"]), part.dtype) for part in blank))
        for key, column in _columns(block):
            column[...] = arrays[key]
        return block

    def _is_working(self, step: int) -> bool:
        with contextlib.suppress(DamagedError):
            return not archive.read_header(self.path(step)).get("diverged")
        return False

    def _prune(self, keep: int) -> None:
        """The newest one from before any divergence stays too, and any that is in use."""
        steps = self.steps()
        kept = {*steps[-keep:], *itertools.islice(filter(self._is_working, reversed(steps)), 1)}
        for step in {*steps} - kept:
            files.remove_unless_in_use(self.path(step))
        needed: set[str] = set()
        for step in self.steps():
            with contextlib.suppress(DamagedError):
                replays = archive.read_header(self.path(step)).get("replay", {})
                needed.update(name for replay in replays.values() for name in replay["blocks"])
        unneeded = (path for path in self._replay.glob(f"*{_SUFFIX}") if path.name not in needed)
        for path in (*unneeded, *self._run.checkpoints.rglob(".*.partial")):
            files.remove_unless_in_use(path)


def _columns(segment: Segment) -> Iterator[tuple[str, Any]]:
    for name, records in segment._asdict().items():
        yield from columns(records, name)


def _id_range(block_name: str) -> tuple[int, int]:
    start, stop, _ = block_name.split("-")
    return int(start), int(stop)
