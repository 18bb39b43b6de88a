"""Paceline's exceptions, and helpers for writing their messages."""

import contextlib
import difflib
import importlib.util
import signal
import sys
from collections.abc import Iterable, Iterator

_MOST_OPTIONS = 100
_WINDOWS_EXITS = {  # NTSTATUS values.
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000374: "heap corruption",
    0xC0000409: "an abort",
}


class InputError(ValueError):
    """The request cannot work as given. The message has the cause and the fix. Exit code 2."""


class RunError(RuntimeError):
    """Work began and cannot go on. Whatever could be saved has been. Exit code 1."""


class DivergedError(RunError):
    """Learning has produced NaN or infinity, so the newest weights are not worth saving."""


class EnvQuit(RunError):
    """The user ended the simulator on purpose. A run stops as it does on closing, with no error."""


@contextlib.contextmanager
def refusing_os_errors(action: str, fix: str) -> Iterator[None]:
    """Raise an OSError as an InputError: "Cannot {action}: {the cause}. {fix}"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot {action}: {error.strerror}. {fix}") from None


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(is_installed, modules)):
        raise InputError(f"This needs the extra {extra}. {install_command(extra)}")


def install_command(extra: str) -> str:
    """The pip command for an extra. It lists the requirements, as Paceline is on no index."""
    import importlib.metadata

    try:
        needs = importlib.metadata.requires("paceline") or []
    except importlib.metadata.PackageNotFoundError:
        return f'In Paceline\'s folder, run: pip install ".[{extra}]"'
    wanted = [x.partition(";")[0].strip() for x in needs if f"'{extra}'" in x.replace('"', "'")]
    return pip_command(wanted)


def pip_command(requirements: Iterable[str]) -> str:
    """With double quotes, which every shell removes. cmd.exe would keep single ones."""
    words = sys.executable, "-m", "pip", "install", *requirements
    return "Run: " + " ".join(f'"{x}"' if set(x) & set(" <>[]!&()'") else x for x in words)


def describe_exit(code: int) -> str:
    """How a process ended, as the rest of a sentence about it."""
    if code >= 0xC0000000:
        return f"was ended by {_WINDOWS_EXITS.get(code, 'an exception')} (0x{code:X})"
    if code >= 0:
        return f"exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " (the system may have run out of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def nearest(word: str, options: Iterable[str]) -> str | None:
    """The option that `word` is most likely a misspelling of, if any is close."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower().replace("-", "_"), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def similar(word: str, options: Iterable[str], most: int = 5) -> list[str]:
    """The options that are somewhat like `word`, or share a word with it. The nearest is first."""
    word, options = word.lower().replace("-", "_"), sorted(options)
    sharing = [x for x in options if {*x.lower().split("_")} & {*word.split("_")}]
    close = difflib.get_close_matches(word, options, most, cutoff=0.5)
    return list(dict.fromkeys([*close[:2], *sharing, *close]))[:most]


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the nearest option, or else all of them."""
    options = sorted(options)
    match = nearest(word, options)
    if match:
        return f"Did you mean {match!r}?"
    more = f", and {len(options) - _MOST_OPTIONS:,} more" if len(options) > _MOST_OPTIONS else ""
    return f"Choose from: {', '.join(options[:_MOST_OPTIONS])}{more}."
