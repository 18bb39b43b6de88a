"""The `paceline` command: exit codes, and one message for each way of failing."""

import gc
import traceback
from typing import NoReturn

from paceline.display import console
from paceline.errors import InputError, RunError
from paceline.nets import cache
from paceline.supervision import signals
from paceline.supervision.shutdown import exit_code, exit_process


def main() -> NoReturn:
    """Exits with 0 when done, 1 on failure, 2 on bad input, and 128 plus a signal's number."""
    signals.exit_at_once_outside_runs()
    gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
    cache.want()
    exit_process(_run())


def _run() -> int:
    try:
        from paceline.cli.commands import app

        app(prog_name="paceline")
    except SystemExit as exit:
        return exit_code(exit)
    except KeyboardInterrupt:
        return 130
    except (InputError, RunError) as error:
        console.warn(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except Exception:
        console.warn(traceback.format_exc().rstrip())
        return 1
    return 0
