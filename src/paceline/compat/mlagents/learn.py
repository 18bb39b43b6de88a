"""What `paceline mlagents` does: train or play, and leave a model for each behaviour."""

import contextlib
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from paceline import algos
from paceline.compat.mlagents import request as requests
from paceline.compat.mlagents.display import Display, Summary
from paceline.compat.mlagents.request import Request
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

_IN_THEIR_WORDS = {
    "--out": "--run-id",
    r"Only these may change: .*": "Rates, max_steps, parameters and launch options may change.",
    r"cnn=(\w+)\. Use auto": r"the visual encoder \1. Use vis_encode_type: match3",
}


def learn(file: str | None, flags: Mapping[str, Mapping[str, Any]], own: Mapping[str, Any]) -> None:
    """`own` are settings in Paceline's terms, which beat the file's."""
    try:
        _learn(file, flags, own)
    except InputError as error:
        message = str(error)
        for ours, theirs in _IN_THEIR_WORDS.items():
            message = re.sub(ours, theirs, message)
        raise InputError(message) from None


def _learn(
    file: str | None, flags: Mapping[str, Mapping[str, Any]], own: Mapping[str, Any]
) -> None:
    require_extra("unity", "grpc", "onnx", "onnxruntime")
    request = requests.read(file, flags)
    for note in request.notes:
        console.warn(f"Note: {note}")
    settings, folder = _overridden(request.settings, own), RunFolder(request.out)
    for path in (request.resume and request.out, settings["initialize_from"]):
        if (
            path
            and any(RunFolder(path).root.glob("*/*.pt"))
            and not RunFolder(path).config.exists()
        ):
            raise InputError(
                f"{path} was trained by mlagents-learn, whose PyTorch checkpoints Paceline cannot "
                "read. Choose another --run-id."
            )
    if request.inference:
        _infer(request, settings)
        return
    changes: dict[str, Any] = {}
    if request.resume and folder.config.exists():
        settings, changes = _resumed(settings, folder)
        resolve(
            request.game, None, settings, stored=folder.read_config()
        )  # Refused before any edit.
    else:
        settings.setdefault("seed", secrets.randbelow(10_000))
        if request.resume:
            console.warn(f"Warning: There is no run in {request.out} to resume, so one is started.")
    if changes:
        edits.set(request.out, **changes)
    given = settings.pop("callbacks", [])
    callbacks = [Display(request), *(given if isinstance(given, list) else [given])]
    modes: dict[str, Any] = {"resume": request.resume, "force": request.force, "progress": False}
    trainer = Trainer(request.game, out=request.out, callbacks=callbacks, **modes, **settings)
    with _exporting(trainer, request), trainer:
        for name, agent in trainer.agents.items():
            start = f"Resuming from step {agent.steps}" if agent.steps else "Starting"
            console.out.line(f"[INFO] {name}. {start}, in {request.out}.")
        for _ in trainer:
            pass


def _overridden(settings: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """An algorithm's key goes to every behaviour that has it."""
    result = {**settings, "policies": {name: dict(x) for name, x in settings["policies"].items()}}
    entries = [result, *result["policies"].values()]
    for key, value in own.items():
        having = [x for x in entries if "algo" in x and key in algos.find(x["algo"]).model_fields]
        if key.startswith("policies.") and (
            entry := result["policies"].get(key.removeprefix("policies.").rpartition(".")[0])
        ):
            having, key = [entry], key.rpartition(".")[2]
        for entry in having or [result]:
            entry[key] = value
    return result


def _resumed(settings: dict[str, Any], folder: RunFolder) -> tuple[dict[str, Any], dict[str, Any]]:
    """As with mlagents-learn, the file's rates and schedules apply: they become live edits."""
    saved = Checkpoints(folder).newest_header().get("policies", {})
    changes: dict[str, Any] = {}
    for name, agent in saved.items():
        entry = settings["policies"].get(name, settings)
        kind = algos.find(agent["algo"])
        for key in kind.live_keys():
            if entry.get("algo") == agent["algo"] and key in entry:
                wanted, now = (_from_the_start(x) for x in (entry[key], agent["settings"][key]))
                changes |= {f"{name}.{key}": wanted} if wanted != now else {}

    def without_live(entry: Mapping[str, Any]) -> dict[str, Any]:
        live = algos.find(entry["algo"]).live_keys() if saved and "algo" in entry else ()
        return {k: x for k, x in entry.items() if k not in (*live, "initialize_from")}

    policies = {name: without_live(entry) for name, entry in settings["policies"].items()}
    return without_live(settings) | {"policies": policies}, changes


def _from_the_start(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return Schedule(**{**value, "after": value.get("after") or 0})


@contextlib.contextmanager
def _exporting(trainer: Trainer, request: Request) -> Iterator[None]:
    """However the run ends, even by Ctrl-C."""
    try:
        yield
    finally:
        if summary := trainer.summary:
            console.out.line(f"[INFO] {summary['status'].capitalize()} at step {summary['steps']}.")
        for name, agent in trainer.agents.items():
            path = export(agent, request.out / f"{name}.onnx", form="unity")
            console.out.line(f"[INFO] Exported {path}")


def _infer(request: Request, settings: Mapping[str, Any]) -> None:
    """Nothing is learned or written."""
    source = request.out if request.resume else settings["initialize_from"]
    if source is None:
        raise InputError("--inference needs a trained run. Add --resume, or --initialize-from.")
    agents, _ = loading.load_named(source, "last", None)
    own = {key: value for key, value in settings.items() if key in RunSettings.model_fields}
    policies = {name: {"agents": x["agents"]} for name, x in settings["policies"].items()}
    game = request.game.model_copy(update={"log_folder": None})
    config = resolve(game, None, own | {"policies": policies, "initialize_from": None, "demos": ()})
    blocks = {name: request.behavior(name).block for name in agents}
    summaries = {k: Summary(k, x.summary_freq, x.trainer_type, 0) for k, x in blocks.items()}

    def watch(counts: Mapping[str, int], episodes: list[Any]) -> bool:
        for name, steps in counts.items():
            summaries[name].episodes += [episode for episode in episodes if episode.policy == name]
            summaries[name].take(steps, None, "Not Training")
        return all(steps >= blocks[name].max_steps for name, steps in counts.items())

    play(config, agents, request.deterministic, watch)
