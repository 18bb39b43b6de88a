"""The `paceline` command: exit codes, and one message for each way of failing."""

import contextlib
import gc
import os
import sys
import threading
import traceback
from typing import NoReturn

from paceline.errors import InputError, RunError
from paceline.nets import cache
from paceline.runs import console
from paceline.training import signals


def main() -> NoReturn:
    """Exits with 0 when done, 1 on failure, 2 on bad input, 130 on Ctrl-C and 143 on SIGTERM."""
    signals.exit_at_once_outside_runs()
    gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
    cache.want()
    code = _run()
    console.flush()
    # Either can block for good: on a pipe that nobody reads, or on a thread stuck in an env.
    flusher = threading.Thread(target=_flush_streams, daemon=True)
    flusher.start()
    flusher.join(1)
    os._exit(code)


def _run() -> int:
    try:
        from paceline.cli.commands import app

        app(prog_name="paceline")
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except KeyboardInterrupt:
        return 130
    except (InputError, RunError) as error:
        console.warn(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except Exception:
        console.warn(traceback.format_exc().rstrip())
        return 1
    return 0


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
