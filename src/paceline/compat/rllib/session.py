"""What takes the place of `ray.init`, and the notes on options that have no effect."""

import weakref
from typing import Any

from paceline.display import console
from paceline.errors import InputError

_IDLE = {"ignore_reinit_error", "include_dashboard", "log_to_driver", "logging_level", "local_mode"}
_IDLE |= {"num_gpus", "object_store_memory", "configure_logging", "namespace", "_temp_dir"}


class Session:
    def __init__(self) -> None:
        self.is_open = False
        self.address: str | None = None
        self.cores: int | None = None
        self.algorithms = weakref.WeakSet[Any]()
        self._told: set[str] = set()

    def note(self, text: str) -> None:
        """Once in a process, however many runs it makes."""
        if text not in self._told:
            self._told.add(text)
            console.warn(f"Note: {text}")

    def idle(self, key: str, reason: str) -> None:
        self.note(f"{key} has no effect here: {reason}.")


session = Session()


def init(address: str | None = None, *, num_cpus: int | None = None, **options: Any) -> None:
    """Nothing needs starting. With an `address`, envs and trials go to that Ray cluster.

    `num_cpus` is how many cores a `Tuner`'s trials share.
    """
    for key in options:
        if key not in _IDLE:
            raise InputError(f"init does not take {key}. Leave it out.")
        if key != "ignore_reinit_error":
            session.idle(f"init's {key}", "no Ray is started")
    session.is_open, session.cores = True, num_cpus or None
    session.address = None if address == "local" else address


def is_initialized() -> bool:
    return session.is_open


def shutdown() -> None:
    """Stop every algorithm that is still running."""
    for algorithm in list(session.algorithms):
        algorithm.stop()
    session.is_open, session.address, session.cores = False, None, None
    console.flush()
