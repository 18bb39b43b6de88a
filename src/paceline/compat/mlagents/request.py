"""A trainer file and mlagents-learn's flags, as the arguments of a `Trainer`."""

import glob
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.compat.mlagents import behaviors, parameters, schema
from paceline.compat.mlagents.behaviors import Translated
from paceline.compat.mlagents.reader import Reader, merged
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError
from paceline.runs.folder import RunFolder

_LONGEST_REPORT = 10_000


@dataclass(frozen=True)
class Request:
    game: UnityEnv
    settings: dict[str, Any]
    behaviors: dict[str, Translated]
    default: Translated | None
    """For a behaviour that the file does not list, if such are allowed."""
    out: Path
    resume: bool
    force: bool
    inference: bool
    deterministic: bool
    notes: list[str]

    def behavior(self, name: str) -> Translated:
        if (found := self.behaviors.get(name, self.default)) is None:
            raise InputError(
                f"The game has the behavior {name!r}, and the file lists "
                f"{', '.join(self.behaviors)}. Use the game's name, or add default_settings."
            )
        return found


def read(file: str | None, flags: Mapping[str, Mapping[str, Any]]) -> Request:
    """`flags` are by the section of the file that they override."""
    reader = Reader(file)
    top = reader.read(schema.File, reader.values, "")

    def section(kind: Any, name: str) -> Any:
        return reader.read(
            kind, {**reader.mapping(getattr(top, name), name), **flags.get(name, {})}, name
        )

    env, engine = section(schema.Env, "env_settings"), section(schema.Engine, "engine_settings")
    saving = section(schema.Checkpoint, "checkpoint_settings")
    others = {"debug": top.debug, "train_model": saving.train_model, **flags.get("flags", {})}
    _note_idle(reader, env, section(schema.Torch, "torch_settings"), others)
    if env.num_envs > 1 and env.env_path is None:
        raise InputError("num_envs above 1 needs a built game. Give --env.")

    if Path(saving.run_id).name in ("", ".."):
        raise InputError(f"The run id {saving.run_id!r} names no folder. Give --run-id a name.")
    for key in reader.mapping(top.behaviors, "behaviors").keys() & schema.Behavior.model_fields:
        raise reader.refusal(f"behaviors.{key}", f"indent {key} further, under a behavior's name.")

    defaults = reader.mapping(top.default_settings, "default_settings")
    listed = {
        str(name): behaviors.translate(reader, _over(defaults, values or {}), f"behaviors.{name}")
        for name, values in reader.mapping(top.behaviors, "behaviors").items()
    }
    has_default = top.default_settings is not None or not listed
    default = behaviors.translate(reader, defaults, "default_settings") if has_default else None
    everyone = [*listed.values(), *([default] if default else [])]

    out = Path(saving.results_dir, saving.run_id).expanduser()
    resume, initialize_from = _beginning(reader, saving, flags.get("checkpoint_settings", {}))
    settings = _run_settings(reader, listed, default, env)
    settings["initialize_from"] = initialize_from or (default and default.block.init_path)
    settings["env_params"] = {
        **parameters.translate(reader, top.parameter_randomization, "parameter_randomization"),
        **parameters.translate(reader, top.environment_parameters, "environment_parameters"),
    }
    deterministic = others.get("deterministic") or any(x.is_deterministic for x in everyone)
    if deterministic and not saving.inference:
        reader.note("deterministic", "training needs to explore; it applies to --inference")
    launch = {"args": env.env_args or (), "num_areas": env.num_areas, "host": others.get("host")}
    launch |= (
        {"port": env.base_port, "log_folder": RunFolder(out).game_logs} if env.env_path else {}
    )
    game = UnityEnv(env.env_path, **launch, **dict(engine))
    force = saving.force and not resume
    modes = resume, force, saving.inference, bool(deterministic)
    return Request(game, settings, listed, default, out, *modes, reader.notes)


def _over(defaults: Mapping[str, Any], values: Any) -> Any:
    """A behaviour with another kind of trainer takes only the hyperparameters that it has too."""
    if isinstance(values, Mapping) and isinstance(
        shared := defaults.get("hyperparameters"), Mapping
    ):
        is_sac = str(values.get("trainer_type", defaults.get("trainer_type"))).lower() == "sac"
        if is_sac != (str(defaults.get("trainer_type")).lower() == "sac"):
            known = (schema.OffPolicy if is_sac else schema.OnPolicy).model_fields
            defaults = {**defaults, "hyperparameters": {k: shared[k] for k in shared if k in known}}
    # With default_settings, ML-Agents fills in the game's reward before it merges.
    implied: dict[str, Any] = (
        {"reward_signals": {"extrinsic": {}}}
        if defaults and "reward_signals" not in defaults
        else {}
    )
    return merged({**implied, **defaults}, values)


def _note_idle(
    reader: Reader, env: schema.Env, torch: schema.Torch, others: Mapping[str, Any]
) -> None:
    limits = "max_lifetime_restarts", "restarts_rate_limit_n", "restarts_rate_limit_period_s"
    reader.idle(env, "a game is restarted for as long as it makes progress in between", *limits)
    if env.env_path is None and env.timeout_wait != schema.Env().timeout_wait:
        reader.note("timeout_wait", "the Editor gets ten minutes to start, and may pause at will")
    reader.idle(
        torch, "JAX takes a GPU if it has one, and --set device=cpu overrides that", "device"
    )
    if env.env_path is None and (env.env_args or env.base_port != schema.Env().base_port):
        reader.idle(
            env, "the Editor is not started from here, and dials 5004", "env_args", "base_port"
        )
    reasons = {
        "debug": "events.jsonl always has every fault",
        "train_model": "training is the default",
    }
    for key in ("debug", "train_model", "torch", "tensorflow"):
        if others.get(key):
            reader.note(key, reasons.get(key, "Paceline learns with JAX"))


def _beginning(
    reader: Reader, saving: schema.Checkpoint, flags: Mapping[str, Any]
) -> tuple[bool, Any]:
    """Whether to resume, and else the run to start from. A flag beats the file."""
    is_typed = bool(flags.get("resume") or flags.get("load_model"))
    outranked = not is_typed and (flags.get("force") or "initialize_from" in flags)
    resume = (saving.resume or saving.load_model) and not outranked
    for key in ("initialize_from", "force") if resume else ():
        if getattr(saving, key):
            reader.note(key, "the run is resumed")
    if resume or saving.initialize_from is None:
        return resume, None
    return False, str(Path(saving.results_dir, saving.initialize_from))


def _run_settings(
    reader: Reader, listed: Mapping[str, Translated], default: Translated | None, env: schema.Env
) -> dict[str, Any]:
    everyone = [*listed.values()] or [*filter(None, [default])]
    if len({(x.checkpoint_every, x.block.keep_checkpoints) for x in everyone}) > 1:
        reader.note(
            "a behavior's own checkpoint settings", "all are saved together, at the most often"
        )
    leagues = [x.self_play for x in everyone if x.self_play is not None]
    if leagues and any(x.self_play != leagues[0] for x in listed.values()):
        reader.note("a behavior's own or missing self_play", "the first block applies to them all")
    policies = {
        name: {"agents": [glob.escape(name)], "steps": own.block.max_steps, **own.algorithm}
        | {"initialize_from": own.block.init_path}
        for name, own in listed.items()
    }
    is_editor = env.env_path is None
    return {
        **(default.algorithm if default else {}),
        "policy_steps": (default or everyone[0]).block.max_steps,
        "policies": policies,
        "self_play": leagues[0] if leagues else None,
        "envs": env.num_envs,
        **({} if env.seed == -1 else {"seed": env.seed}),
        "step_timeout": env.timeout_wait,
        **({} if is_editor else {"startup_timeout": env.timeout_wait + 10}),
        "report_every": min(_LONGEST_REPORT, *(x.block.summary_freq for x in everyone)),
        "checkpoint_every": min(x.checkpoint_every for x in everyone),
        "keep_checkpoints": max(x.block.keep_checkpoints for x in everyone),
        "save_replay": all(x.saves_replay for x in everyone)
        or any(x.saves_replay and x.block.trainer_type == "sac" for x in everyone),
    }
