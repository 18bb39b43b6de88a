"""A private folder for compiled code, so that each thing is compiled once.

Only Paceline's own processes turn it on. In a program of the user's, JAX's cache is theirs to set.
"""

import contextlib
import hashlib
import os
import platform
import time
import warnings
from pathlib import Path

_KEPT_SECONDS = 30 * 86_400

_is_wanted = False


def want() -> None:
    global _is_wanted
    _is_wanted = True


def prepare(threads: int) -> Path | None:
    """The folder to use, if one is wanted and nobody else could plant code in it."""
    if not _is_wanted:
        return None
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and (
            root.stat().st_uid != os.getuid() or root.stat().st_mode & 0o22
        ):
            return None
        for entry in root.glob("*/*-cache"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
                    entry.unlink()
    except (OSError, RuntimeError):
        return None
    # An entry that is half written fails its checksum, and is simply compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    return root / f"{_processor()}-{threads}"


def _processor() -> str:
    """Home folders are often shared between machines whose processors differ."""
    description = [platform.machine(), platform.node()]
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        description = [x for x in first if x.startswith(("model", "flags", "Features", "CPU part"))]
    return hashlib.sha256(repr(description).encode()).hexdigest()[:12]
