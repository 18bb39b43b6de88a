"""A private folder for JAX's persistent compilation cache.

Only Paceline's own processes turn it on. A user's program keeps its own JAX cache settings.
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
    """The cache folder, or None if it is not wanted or another user could write to it."""
    if not _is_wanted:
        return None
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline")
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        stat = root.stat()
        if hasattr(os, "getuid") and (stat.st_uid != os.getuid() or stat.st_mode & 0o22):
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
    """A hash of the CPU model, since machines with different CPUs often share a home folder."""
    description = [platform.machine(), platform.node()]
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        description = [x for x in first if x.startswith(("model", "flags", "Features", "CPU part"))]
    return hashlib.sha256(repr(description).encode()).hexdigest()[:12]
