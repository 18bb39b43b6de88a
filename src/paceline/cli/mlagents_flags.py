"""The flags of mlagents-learn. Uses argparse, since `--env-args` takes the rest of the line."""

import argparse
from typing import Any, NoReturn

from paceline.cli.options import settings
from paceline.errors import InputError

_VALUES = {
    "env_settings": "env_path base_port num_envs num_areas timeout_wait seed max_lifetime_restarts "
    "restarts_rate_limit_n restarts_rate_limit_period_s",
    "engine_settings": "width height quality_level time_scale target_frame_rate capture_frame_rate",
    "checkpoint_settings": "run_id results_dir initialize_from",
    "torch_settings": "device",
}
_SWITCHES = {
    "engine_settings": "no_graphics no_graphics_monitor",
    "checkpoint_settings": "resume force inference load_model train_model",
    "flags": "debug deterministic torch tensorflow",
}
_SPELLINGS = {
    "env_path": "env",
    "load_model": "load",
    "train_model": "train",
    "device": "torch-device",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See 'paceline mlagents --help'.")


def parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="paceline mlagents",
        description="Train a Unity game. Without --env, it waits for the Editor.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", default=None, metavar="CONFIG.yaml")
    for table, options in (_VALUES, {"metavar": "X"}), (_SWITCHES, {"action": "store_true"}):
        for section, keys in table.items():
            for key in keys.split():
                flag = f"--{_SPELLINGS.get(key, key.replace('_', '-'))}"
                parser.add_argument(flag, dest=f"{section}.{key}", **options)  # type: ignore[arg-type]
    rest = {"nargs": argparse.REMAINDER, "help": "The rest of the line goes to the game."}
    parser.add_argument("--env-args", dest="env_settings.env_args", **rest)  # type: ignore[arg-type]
    parser.add_argument("--pace", help="exact (the default), realtime or serial.")
    parser.add_argument("--host", dest="flags.host", metavar="ADDRESS", help="Instead of loopback.")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="A Paceline setting.")
    return parser


def parse(words: list[str]) -> tuple[str | None, dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns the trainer file, the flags by the section they override, and Paceline's settings."""
    given, sections = vars(parser().parse_args(words)), dict[str, dict[str, Any]]()
    for name, value in given.items():
        section, _, key = name.partition(".")
        if key:
            sections.setdefault(section, {})[key] = value
    return given["file"], sections, settings(given.get("set"), None, pace=given.get("pace"))
