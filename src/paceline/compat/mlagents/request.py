"""Translates a trainer file and mlagents-learn's flags to the arguments of a `Trainer`."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.compat.mlagents import behaviors, parameters, schema
from paceline.compat.mlagents.behaviors import BehaviorConfig
from paceline.compat.mlagents.reader import Reader, merged
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError
from paceline.runs.folder import RunFolder

_MAX_REPORT_STEPS = 10_000

Flags = Mapping[str, Mapping[str, Any]]
"""Command-line flags, grouped by the section of the file that they override."""


@dataclass(frozen=True)
class LearnRequest:
    game: UnityEnv
    settings: dict[str, Any]
    behaviors: dict[str, BehaviorConfig]
    default: BehaviorConfig | None
    """For a behaviour that the file does not list, if such are allowed."""
    out: Path
    resume: bool
    force: bool
    inference: bool
    deterministic: bool
    notes: list[str]

    def behavior(self, name: str) -> BehaviorConfig:
        if (found := self.behaviors.get(name, self.default)) is None:
            raise InputError(
                f"The game has the behavior {name!r}, and the file lists "
                f"{', '.join(self.behaviors)}. Use the game's name, or add default_settings."
            )
        return found


def read(file: str | None, flags: Flags) -> LearnRequest:
    reader = Reader(file)
    top = reader.read(schema.File, reader.values, "")

    def section(kind: Any, name: str) -> Any:
        in_file = reader.mapping(getattr(top, name), name)
        return reader.read(kind, {**in_file, **flags.get(name, {})}, name)

    env = section(schema.EnvBlock, "env_settings")
    engine = section(schema.Engine, "engine_settings")
    saving = section(schema.CheckpointBlock, "checkpoint_settings")
    others = {"debug": top.debug, "train_model": saving.train_model, **flags.get("flags", {})}
    others["has_port_flag"] = "base_port" in flags.get("env_settings", {})
    _note_ignored(reader, env, section(schema.Torch, "torch_settings"), others)
    if env.num_envs > 1 and env.env_path is None:
        raise InputError("num_envs above 1 needs a built game. Give --env.")

    if Path(saving.run_id).name in ("", ".."):
        raise InputError(f"The run id {saving.run_id!r} names no folder. Give --run-id a name.")
    blocks = reader.mapping(top.behaviors, "behaviors")
    for key in blocks.keys() & schema.Behavior.model_fields:
        raise reader.error_at(f"behaviors.{key}", f"indent {key} further, under a behavior's name.")

    defaults = reader.mapping(top.default_settings, "default_settings")
    listed = {}
    for name, values in blocks.items():
        values = _with_defaults(defaults, values or {})
        listed[str(name)] = behaviors.translate(reader, values, f"behaviors.{name}")
    has_default = top.default_settings is not None or not listed
    default = behaviors.translate(reader, defaults, "default_settings") if has_default else None
    configs = [*listed.values(), *([default] if default else [])]

    out = Path(saving.results_dir, saving.run_id).expanduser()
    resume, initialize_from = _start_mode(reader, saving, flags.get("checkpoint_settings", {}))
    settings = _run_settings(reader, listed, default, env)
    settings["initialize_from"] = initialize_from or (default and default.block.init_path)
    settings["env_params"] = {
        **parameters.translate(reader, top.parameter_randomization, "parameter_randomization"),
        **parameters.translate(reader, top.environment_parameters, "environment_parameters"),
    }
    deterministic = others.get("deterministic") or any(x.is_deterministic for x in configs)
    if deterministic and not saving.inference:
        reader.note("deterministic", "training needs to explore; it applies to --inference")
    launch = {"args": env.env_args or (), "num_areas": env.num_areas, "host": others.get("host")}
    if env.env_path:
        launch |= {"port": env.base_port, "log_folder": RunFolder(out).game_logs}
    elif others["has_port_flag"]:  # A file's base_port is for builds, and often just the default.
        launch["port"] = env.base_port
    game = UnityEnv(path=env.env_path, **launch, **dict(engine))
    force = saving.force and not resume
    modes = resume, force, saving.inference, bool(deterministic)
    return LearnRequest(game, settings, listed, default, out, *modes, reader.notes)


def _with_defaults(defaults: Mapping[str, Any], values: Any) -> Any:
    """A behaviour with another trainer_type inherits only the hyperparameters of that type."""
    shared = defaults.get("hyperparameters")
    if isinstance(values, Mapping) and isinstance(shared, Mapping):
        is_sac = str(values.get("trainer_type", defaults.get("trainer_type"))).lower() == "sac"
        if is_sac != (str(defaults.get("trainer_type")).lower() == "sac"):
            known = (schema.OffPolicy if is_sac else schema.OnPolicy).model_fields
            defaults = {**defaults, "hyperparameters": {k: shared[k] for k in shared if k in known}}
    if defaults:  # ML-Agents then fills in the extrinsic reward before it merges.
        defaults = {"reward_signals": {"extrinsic": {}}, **defaults}
    return merged(defaults, values)


def _note_ignored(
    reader: Reader, env: schema.EnvBlock, torch: schema.Torch, others: Mapping[str, Any]
) -> None:
    limits = "max_lifetime_restarts", "restarts_rate_limit_n", "restarts_rate_limit_period_s"
    reason = "a game is restarted for as long as it makes progress in between"
    reader.note_ignored(env, reason, *limits)
    if env.env_path is None and env.timeout_wait != schema.EnvBlock().timeout_wait:
        reader.note("timeout_wait", "the Editor gets ten minutes to start, and may be paused")
    reason = "JAX uses a GPU if it has one, unless given --set device=cpu"
    reader.note_ignored(torch, reason, "device")
    if env.env_path is None and env.env_args:
        reader.note("env_args", "the Editor is not started from here")
    has_own_port = env.base_port != schema.EnvBlock().base_port and not others["has_port_flag"]
    if env.env_path is None and has_own_port:
        reader.note("base_port", "the Editor's port is 5004. If you changed it, give --base-port")
    reasons = {"debug": "events.jsonl has every fault", "train_model": "training is the default"}
    for key in ("debug", "train_model", "torch", "tensorflow"):
        if others.get(key):
            reader.note(key, reasons.get(key, "Paceline learns with JAX"))


def _start_mode(
    reader: Reader, saving: schema.CheckpointBlock, flags: Mapping[str, Any]
) -> tuple[bool, Any]:
    """Returns (whether to resume, the run to initialise from). Flags override the file."""
    has_resume_flag = flags.get("resume") or flags.get("load_model")
    is_overridden = not has_resume_flag and (flags.get("force") or "initialize_from" in flags)
    resume = (saving.resume or saving.load_model) and not is_overridden
    for key in ("initialize_from", "force") if resume else ():
        if getattr(saving, key):
            reader.note(key, "the run is resumed")
    if resume or saving.initialize_from is None:
        return resume, None
    return False, str(Path(saving.results_dir, saving.initialize_from))


def _run_settings(
    reader: Reader,
    listed: Mapping[str, BehaviorConfig],
    default: BehaviorConfig | None,
    env: schema.EnvBlock,
) -> dict[str, Any]:
    configs = [*listed.values()] or [*filter(None, [default])]
    if len({(x.checkpoint_every, x.block.keep_checkpoints) for x in configs}) > 1:
        reader.note("a behavior's own checkpoint settings", "the shortest interval applies to all")
    self_plays = [x.self_play for x in configs if x.self_play is not None]
    if self_plays and any(x.self_play != self_plays[0] for x in listed.values()):
        reader.note("a behavior's own or missing self_play", "the first block applies to them all")
    policies = {
        name: {"agents": [glob.escape(name)], "steps": x.block.max_steps, **x.algorithm}
        | {"initialize_from": x.block.init_path}
        for name, x in listed.items()
    }
    is_editor = env.env_path is None
    return {
        **(default.algorithm if default else {}),
        "policy_steps": (default or configs[0]).block.max_steps,
        "policies": policies,
        "self_play": self_plays[0] if self_plays else None,
        "envs": env.num_envs,
        **({} if env.seed == -1 else {"seed": env.seed}),
        "step_timeout": env.timeout_wait,
        **({} if is_editor else {"startup_timeout": env.timeout_wait + 10}),
        "report_every": min(_MAX_REPORT_STEPS, *(x.block.summary_freq for x in configs)),
        "checkpoint_every": min(x.checkpoint_every for x in configs),
        "keep_checkpoints": max(x.block.keep_checkpoints for x in configs),
        "save_replay": all(x.saves_replay for x in configs)
        or any(x.saves_replay and x.block.trainer_type == "sac" for x in configs),
    }
