"""Writes a video one frame at a time, so that memory does not grow with its length."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

from PIL import GifImagePlugin, Image

from paceline.core.files import replacing
from paceline.envs.wrappers.video import Frame
from paceline.errors import InputError, refusing_os_errors, require_extra
from paceline.runs.folder import StrPath

_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}
_MIN_SIDE = 192  # Smaller frames are enlarged, by nearest neighbour.
_SHORTEST_GIF_DELAY = 2  # In hundredths of a second. Browsers slow down anything quicker.


class Video:
    """All frames take the size and the rate of the first."""

    def __init__(self, file: IO[bytes], suffix: str) -> None:
        self._file, self._suffix = file, suffix
        self._writer: _Gif | _Movie | None = None

    def add(self, frame: Frame) -> None:
        if not isinstance(frame, Frame):  # An env may send messages of its own.
            return
        image = Image.fromarray(frame.pixels)
        if self._writer is None:
            scale = max(1, _MIN_SIDE // max(image.size))
            width, height = (scale * n + scale * n % 2 for n in image.size)  # Codecs need even.
            self._size = width, height
            if self._suffix == ".gif":
                self._writer = _Gif(self._file, self._size, frame.rate)
            else:
                self._writer = _Movie(self._file, self._suffix, self._size, frame.rate)
        self._writer.add(image.resize(self._size, Image.Resampling.NEAREST))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


@contextlib.contextmanager
def writing(file: StrPath) -> Iterator[Video]:
    """The file appears only once it is complete."""
    path = Path(file).expanduser()
    if (suffix := path.suffix.lower()) not in (".gif", *_CODECS) or path.is_dir():
        raise InputError(f"--video is {path}. Give the name of a .gif, .mp4 or .webm file.")
    require_encoder(suffix)
    with refusing_os_errors(f"write {path}", "Choose another place."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, False) as opened, contextlib.closing(Video(opened, suffix)) as video:
            yield video


def require_encoder(suffix: str) -> None:
    if suffix != ".gif":
        try:
            require_extra("video", "av")
        except InputError as error:
            raise InputError(f"A .gif needs nothing more, but {suffix} does. {error}") from None


class _Gif:
    # Pillow's save_all and imageio keep every frame until the end: for 1,000 frames of 600x400,
    # 230 MB and 1,140 MB, against 5 MB here. So Pillow encodes the frames, one at a time.
    def __init__(self, file: IO[bytes], size: tuple[int, int], rate: float) -> None:
        self._file, self._delay = file, 100 / rate  # In hundredths of a second.
        self._frames = self._total_delay = 0
        file.writelines(GifImagePlugin.getheader(Image.new("P", size), info={"loop": 0})[0])

    def add(self, image: Image.Image) -> None:
        self._frames += 1
        delay = round(self._frames * self._delay) - self._total_delay
        if delay >= _SHORTEST_GIF_DELAY:  # Otherwise the frame is skipped, to keep the speed.
            self._total_delay += delay
            paletted = image.quantize(method=Image.Quantize.FASTOCTREE)
            options: dict[str, Any] = {"duration": 10 * delay, "include_color_table": True}
            self._file.writelines(GifImagePlugin.getdata(paletted, **options))

    def close(self) -> None:
        self._file.write(b";")  # The GIF trailer.


class _Movie:
    def __init__(self, file: IO[bytes], suffix: str, size: tuple[int, int], rate: float) -> None:
        import av

        self._container, self._frame_of = av.open(file, "w", suffix[1:]), av.VideoFrame.from_image
        self._stream = self._container.add_stream(
            _CODECS[suffix],
            Fraction(rate).limit_denominator(1000),
            options={"preset": "veryfast"} if suffix == ".mp4" else {"deadline": "realtime"},
        )
        codec = self._stream.codec_context
        (codec.width, codec.height), codec.pix_fmt = size, "yuv420p"

    def add(self, image: Image.Image) -> None:
        self._container.mux(self._stream.encode(self._frame_of(image)))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()
