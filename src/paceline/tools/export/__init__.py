"""`export`: writes an agent's policy as one ONNX file, by tracing its acting function."""

from pathlib import Path
from typing import Any, Literal

import jax

from paceline.agents.agent import Agent
from paceline.core.files import write_atomically
from paceline.errors import InputError, refusing_os_errors, require_extra
from paceline.runs import loading
from paceline.runs.folder import StrPath


def export(
    run: StrPath | Agent,
    out: StrPath,
    *,
    form: Literal["plain", "unity", "godot"] | None = None,
    sample: bool = False,
    checkpoint: str | int = "last",
    policy: str | None = None,
    algo: Any = None,
) -> Path:
    """Write a model that acts as the agent does, once onnxruntime has confirmed that it does.

    Args:
        run: A run folder, an agent or its file, or what `train` returned.
        form: "unity" and "godot" are what those engines run. A game's agent gets its engine's.
        sample: Sample actions, rather than taking the likeliest. The Unity form outputs both.
        checkpoint, policy, algo: As for `load`. Without `algo`, config.yaml's parts are imported.
    """
    require_extra("onnx", "onnx", "onnxruntime")
    from paceline.tools.export import forms, godot, unity, verify

    path, agent = Path(out).expanduser(), _agent(run, checkpoint, policy, algo)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file, such as policy.onnx.")
    if path.exists() and path.suffix.lower() != ".onnx":
        raise InputError(f"{path} exists, and is no .onnx file. Choose another --out.")
    chosen = form or agent.spec.export_form
    engines = {"unity": unity.Unity, "godot": godot.Godot}
    if chosen not in ("plain", *engines):
        raise InputError(f"There is no form {chosen!r}. Choose plain, unity or godot.")
    if sample and chosen in engines:
        raise InputError(f"With the form {chosen}, the game says whether to sample. Leave it out.")
    layout = engines[chosen](agent) if chosen in engines else forms.Plain(agent, sample)
    # A GPU multiplies in TF32 by default, which is too coarse to check the model against.
    with jax.default_matmul_precision("float32"):
        data = layout.model().SerializeToString()
        compared = forms.Plain(agent, False) if sample else layout
        verify.check(data, compared, agent, is_sampled=sample)
    with refusing_os_errors(f"write {path}", "Choose another --out."):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    return path


def _agent(run: Any, checkpoint: str | int, policy: str | None, algo: Any) -> Agent:
    if isinstance(run, Agent):
        agents = {"agent": run}
    elif hasattr(run, "agents") and (checkpoint == "last" or run.out is None):
        agents = run.agents
    else:
        folder = getattr(run, "out", run)
        return loading.load_named(folder, checkpoint, algo, [policy])[0].popitem()[1]
    if checkpoint != "last":
        raise InputError("An agent has no checkpoints to choose from. Give its run folder.")
    return loading.choose(agents, policy)
