"""`paceline mlagents`: train and export an ONNX model for each behaviour, or run inference."""

import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from paceline import algos
from paceline.compat.mlagents import request as requests
from paceline.compat.mlagents.display import BehaviorSummary, SummaryCallback
from paceline.compat.mlagents.request import Flags, LearnRequest
from paceline.config.resolving import resolve
from paceline.config.run_settings import RunSettings
from paceline.display import console
from paceline.errors import InputError, require_extra
from paceline.runs import edits, loading
from paceline.runs.checkpoints import Checkpoints
from paceline.runs.folder import RunFolder
from paceline.settings.schedule import Schedule
from paceline.tools.export import export
from paceline.tools.play import play
from paceline.training.trainer import Trainer

# Advice in Paceline's error messages, and the same advice in terms of mlagents-learn.
_REWORDINGS = {
    "--out": "--run-id",
    r"Only these may change: .*": "Rates, max_steps, parameters and launch options may change.",
    r"cnn=(\w+)\. Use auto": r"the visual encoder \1. Use vis_encode_type: match3",
}


def learn(file: str | None, flags: Flags, overrides: Mapping[str, Any]) -> None:
    """`overrides` are Paceline's own settings, which take precedence over the file's."""
    try:
        _learn(file, flags, overrides)
    except InputError as error:
        message = str(error)
        for pattern, replacement in _REWORDINGS.items():
            message = re.sub(pattern, replacement, message)
        raise InputError(message) from None


def _learn(file: str | None, flags: Flags, overrides: Mapping[str, Any]) -> None:
    require_extra("unity", "grpc", "onnx", "onnxruntime")
    request = requests.read(file, flags)
    for note in request.notes:
        console.warn(f"Note: {note}")
    settings, folder = _overridden(request.settings, overrides), RunFolder(request.out)
    sources = request.out if request.resume else None, settings["initialize_from"]
    for path in filter(None, sources):
        if any(RunFolder(path).root.glob("*/*.pt")) and not RunFolder(path).config.exists():
            raise InputError(
                f"{path} was trained by mlagents-learn, whose PyTorch checkpoints Paceline cannot "
                "read. Choose another --run-id."
            )
    if request.inference:
        _infer(request, settings)
        return
    if request.resume and folder.config.exists():
        settings, changes = _resumed(settings, folder)
        # Validate first, so that a resume that is refused leaves no edit behind.
        resolve(request.game, None, settings, stored=folder.read_config())
        if changes:
            edits.set(request.out, **changes)
    else:
        settings.setdefault("seed", secrets.randbelow(10_000))
        if request.resume:
            console.warn(f"Warning: There is no run in {request.out} to resume, so one is started.")
    given = settings.pop("callbacks", [])
    callbacks = [SummaryCallback(request), *(given if isinstance(given, list) else [given])]
    modes: dict[str, Any] = {"resume": request.resume, "force": request.force, "progress": False}
    trainer = Trainer(request.game, out=request.out, callbacks=callbacks, **modes, **settings)
    with _exporting(trainer, request), trainer:
        for name, agent in trainer.agents.items():
            start = f"Resuming from step {agent.steps}" if agent.steps else "Starting"
            console.out.line(f"[INFO] {name}. {start}, in {request.out}.")
        for _ in trainer:
            pass


def _overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An algorithm's setting goes to every behaviour that has it, or to `policies.NAME` alone."""
    result = {**settings, "policies": {name: dict(x) for name, x in settings["policies"].items()}}
    entries = [result, *result["policies"].values()]
    for key, value in overrides.items():
        targets = [x for x in entries if "algo" in x and key in algos.find(x["algo"]).model_fields]
        name, _, last = key.removeprefix("policies.").rpartition(".")
        if key.startswith("policies.") and name in result["policies"]:
            targets, key = [result["policies"][name]], last
        for entry in targets or [result]:
            entry[key] = value
    return result


def _resumed(settings: dict[str, Any], folder: RunFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns (settings, live edits). As in mlagents-learn, the file's rates apply on resume."""
    saved = Checkpoints(folder).newest_header().get("policies", {})
    changes: dict[str, Any] = {}
    for name, agent in saved.items():
        entry = settings["policies"].get(name, settings)
        if not agent["settings"]["hidden"] and len(entry.get("hidden", ())) == 1:
            entry["hidden"] = []  # The first release built no layer for num_layers: 0.
        for key in algos.find(agent["algo"]).live_keys():
            if entry.get("algo") == agent["algo"] and key in entry:
                wanted = _from_the_start(entry[key])
                if wanted != _from_the_start(agent["settings"][key]):
                    changes[f"{name}.{key}"] = wanted

    def without_live(entry: Mapping[str, Any]) -> dict[str, Any]:
        live = algos.find(entry["algo"]).live_keys() if saved and "algo" in entry else ()
        return {k: x for k, x in entry.items() if k not in (*live, "initialize_from")}

    policies = {name: without_live(entry) for name, entry in settings["policies"].items()}
    return without_live(settings) | {"policies": policies}, changes


def _from_the_start(value: Any) -> Any:
    """A schedule counts from step 0, and not from the step of the edit."""
    if not isinstance(value, Mapping):
        return value
    return Schedule(**{**value, "after": value.get("after") or 0})


@contextlib.contextmanager
def _exporting(trainer: Trainer, request: LearnRequest) -> Iterator[None]:
    """Export the models on exit, however the run ends, even by Ctrl-C."""
    try:
        yield
    finally:
        if summary := trainer.summary:
            console.out.line(f"[INFO] {summary['status'].capitalize()} at step {summary['steps']}.")
        for name, agent in trainer.agents.items():
            path = export(agent, request.out / f"{name}.onnx", form="unity")
            console.out.line(f"[INFO] Exported {path}")


def _infer(request: LearnRequest, settings: Mapping[str, Any]) -> None:
    """`--inference`: nothing is learned or written."""
    source = request.out if request.resume else settings["initialize_from"]
    if source is None:
        raise InputError("--inference needs a trained run. Add --resume, or --initialize-from.")
    agents, _ = loading.load_named(source, "last", None)
    run = {key: value for key, value in settings.items() if key in RunSettings.model_fields}
    policies = {name: {"agents": x["agents"]} for name, x in settings["policies"].items()}
    game = request.game.model_copy(update={"log_folder": None})
    config = resolve(game, None, run | {"policies": policies, "initialize_from": None, "demos": ()})
    blocks = {name: request.behavior(name).block for name in agents}
    summaries = {
        name: BehaviorSummary(name, x.summary_freq, x.trainer_type, 0) for name, x in blocks.items()
    }

    def watch(counts: Mapping[str, int], episodes: list[Any]) -> bool:
        for name, steps in counts.items():
            summaries[name].episodes += [episode for episode in episodes if episode.policy == name]
            summaries[name].print_if_due(steps, None, "Not Training")
        return all(steps >= blocks[name].max_steps for name, steps in counts.items())

    play(config, agents, request.deterministic, watch)
