"""Where a `Logger` writes: the interface of a sink, and the sinks that fill a run folder."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.core.files import write_even_if_open
from paceline.core.rows import Array
from paceline.runs import tensorboard
from paceline.runs.folder import RunFolder, to_json
from paceline.runs.lines import append, append_record, read_lines

Record = Mapping[str, Any]


class Sink:
    """Override what you need. Methods run in order on the thread of the heartbeat: be quick."""

    name: str
    """For a message, if it cannot write."""

    def begin(self, step: int) -> None:
        """Training starts at `step`. What an earlier start logged after it will happen again."""

    def text(self, text: str) -> None:
        """Something that the run or an env printed."""

    def event(self, record: Record) -> None: ...

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def images(self, step: int, images: Mapping[str, Array]) -> None:
        """By name, [height, width, 3] uint8."""

    def video(self, step: int, suffix: str, data: bytes) -> None:
        """The contents of a file with this suffix."""

    def status(self, record: Record) -> None:
        """Once a second."""

    def summary(self, record: Record) -> None:
        """When the run has ended."""


class TextFiles(Sink):
    """output.log, and the .json and .jsonl files."""

    name = "the log files"

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def begin(self, step: int) -> None:
        kept = (x for x in read_lines(self._folder.metrics) if x.get("steps", 0) <= step)
        write_even_if_open(self._folder.metrics, "".join(map(to_json, kept)).encode())

    def text(self, text: str) -> None:
        append(lambda: self._folder.log, text.encode(errors="replace"))

    def event(self, record: Record) -> None:
        append_record(lambda: self._folder.events, record)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        append_record(lambda: self._folder.metrics, {"steps": step, **values})

    def status(self, record: Record) -> None:
        write_even_if_open(self._folder.status, to_json(record, 1).encode(), durable=False)

    def summary(self, record: Record) -> None:
        write_even_if_open(self._folder.summary, to_json(record, 1).encode())


class TensorBoard(Sink):
    """An event file, and the latest of each image as a file in `pictures/`."""

    name = "the TensorBoard file"

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._events = folder, tensorboard.EventFile(0)

    def begin(self, step: int) -> None:
        self._events = tensorboard.EventFile(step)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        append(self._path, self._events.scalars(step, values))

    def images(self, step: int, images: Mapping[str, Array]) -> None:
        from PIL import Image

        self._folder.pictures.mkdir(exist_ok=True)
        for name, pixels in images.items():
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            path = self._folder.pictures / (re.sub(r"[^\w.-]", "_", name) + ".png")
            write_even_if_open(path, png.getvalue(), durable=False)
            event = self._events.image(step, name, png.getvalue(), pixels.shape)
            append(self._path, event)

    def _path(self) -> Path:
        return self._folder.root / self._events.name


class Videos(Sink):
    name = "the video"

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def video(self, step: int, suffix: str, data: bytes) -> None:
        self._folder.videos.mkdir(exist_ok=True)
        write_even_if_open(self._folder.videos / f"step-{step:012}{suffix}", data, durable=False)


def folder_sinks(folder: RunFolder | None) -> list[Sink]:
    return [TextFiles(folder), TensorBoard(folder), Videos(folder)] if folder else []
