"""The command that starts an exported game, or a project in the engine."""

import os
import shutil
import subprocess
from pathlib import Path

from paceline.envs.games.process import find_executable
from paceline.envs.godot.settings import GodotEnv
from paceline.errors import InputError, describe_exit, refusing_os_errors

_PROJECT_FILE = "project.godot"
_LIST_OF_CLASSES = ".godot/global_script_class_cache.cfg"
_IMPORT_SECONDS = 600


def command(game: GodotEnv, port: int, seed: int) -> list[str] | None:
    """None for the Editor."""
    if game.path is None:
        return None
    if (project := _project(game)) is not None:
        words = [_engine(game), "--path", str(project)]
    elif Path(game.path).suffix in (".tscn", ".scn"):
        raise InputError(f"{game.path} is a scene. Give its project's folder, and it in args.")
    elif game.engine is not None:
        raise InputError(f"engine runs a project, and {game.path} has no {_PROJECT_FILE}.")
    else:
        words = [str(find_executable(game.path, "Godot"))]
    if not game.show_window:
        words += ["--headless", "--disable-render-loop"]
        if game.speedup is None:  # This unties the engine from the clock.
            words += ["--fixed-fps", "60"]
    options = {"speedup": game.speedup, "action_repeat": game.action_repeat}
    options |= {"port": port, "env_seed": seed}
    return [*words, *(f"--{k}={x}" for k, x in options.items() if x is not None), *game.args]


def import_new_project(game: GodotEnv) -> None:
    """Godot cannot run a project until it has imported its files, and listed its classes."""
    if (project := _project(game)) is None or (project / _LIST_OF_CLASSES).exists():
        return
    words = [_engine(game), "--headless", "--path", str(project), "--import"]
    fix = "Open it once in the Editor."
    try:
        with refusing_os_errors(f"start {words[0]}", "Use an engine for this system."):
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_SECONDS
            )
    except subprocess.TimeoutExpired:
        raise InputError(f"Godot did not import {project} in {_IMPORT_SECONDS} s. {fix}") from None
    if done.returncode:
        raise InputError(f"Godot {describe_exit(done.returncode)}, importing {project}. {fix}")


def _project(game: GodotEnv) -> Path | None:
    """The folder, if `path` is a project's, or its project file."""
    if game.path is None:
        return None
    folder = Path(game.path.removesuffix(_PROJECT_FILE))
    return folder if (folder / _PROJECT_FILE).is_file() else None


def _engine(game: GodotEnv) -> str:
    chosen = game.engine or os.environ.get("GODOT")
    names = [chosen] if chosen else ["godot", "godot4"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise InputError(
        f"{game.path} is a Godot project, and the engine {names[0]!r} was not found. Give its "
        "executable with --env-arg engine=PATH or in the variable GODOT, or export the game."
    )
