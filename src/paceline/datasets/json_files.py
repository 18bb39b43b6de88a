"""The text of an episode file in JSON."""

from pathlib import Path

from paceline.errors import InputError
from paceline.settings import text

MAX_FILE_BYTES = 256 * 2**20  # RLlib itself starts a new file at 64 MiB.


def first_characters(start: bytes) -> str:
    """Without white space. JSON's punctuation is ASCII, so the encoding need not be known."""
    return "".join(start.decode("ascii", "ignore").replace("\0", "").split())


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 256 MiB. Split it, and give the folder.")
    return text.decode(path.read_bytes())
