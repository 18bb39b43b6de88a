"""The ways in which Paceline fails, and the helpers that make a refusal useful."""

import difflib
import importlib.util
import shlex
import sys
from collections.abc import Iterable


class InputError(ValueError):
    """The request cannot work as given. The message has the cause and the fix. Exit code 2."""


class RunError(RuntimeError):
    """Work began and cannot go on. Whatever could be saved has been. Exit code 1."""


class DivergedError(RunError):
    """Learning has produced NaN or infinity, so the newest weights are not worth saving."""


class EnvQuit(RunError):
    """The user ended the simulator on purpose. A run stops as it does on closing, with no error."""


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(_is_installed, modules)):
        raise InputError(f"This needs the extra {extra}. {install_command(extra)}")


def install_command(extra: str) -> str:
    """For this interpreter, and from wherever this Paceline came: it is on no package index."""
    import importlib.metadata

    try:
        needs = importlib.metadata.requires("paceline") or []
    except importlib.metadata.PackageNotFoundError:
        return f"In Paceline's folder, run: pip install '.[{extra}]'"
    wanted = [
        need.partition(";")[0].strip() for need in needs if f"'{extra}'" in need.replace('"', "'")
    ]
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *wanted])}"


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent.
        return False


def nearest(word: str, options: Iterable[str]) -> str | None:
    """The option that `word` is most likely a misspelling of, if any is close."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower().replace("-", "_"), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, options: Iterable[str]) -> str:
    """A sentence that offers the nearest option, or else all of them."""
    options = sorted(options)
    match = nearest(word, options)
    return f"Did you mean {match!r}?" if match else f"Choose from: {', '.join(options)}."
