"""`record`: a trained agent's play, as an episode file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.actors.evaluator import EvaluationRequest
from paceline.core.rows import Segment
from paceline.core.specs import Spec
from paceline.datasets import native
from paceline.errors import InputError
from paceline.replay import recording
from paceline.replay.recording import Recording
from paceline.runs import loading
from paceline.runs.folder import StrPath
from paceline.tools.evaluate import EvaluationSetup


def record(
    run: Any,
    out: StrPath,
    env: Any = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    checkpoint: str | int = "last",
    sample: bool = False,
    max_steps: int | None = None,
    policy: str | None = None,
    force: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    env_params: Mapping[str, Any] | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    algo: Any = None,
    wrappers: Any = None,
) -> Recording:
    """Play as `evaluate` does, and write the steps to the file `out`.

    `policy` says whose, if the run has several. `force` replaces a file that exists. If the play
    is stopped, the episodes that had ended are written.
    """
    request = EvaluationRequest(episodes=episodes, seed=seed, max_steps=max_steps, sample=sample)
    native.require_unused(path := Path(out).expanduser(), force)
    setup = EvaluationSetup(
        run, env, checkpoint, algo, env_kwargs, wrappers, prefers_eval_env=False
    )
    parts: list[Recording] = []
    wanted, size = loading.choose({name: name for name in setup.agents}, policy), 0

    def keep(name: str, spec: Spec, segment: Segment) -> None:
        nonlocal size
        if name != wanted:
            return
        if (size := size + segment.rows.nbytes + segment.decisions.nbytes) > recording.MAX_BYTES:
            raise recording.too_large(f"{path} has the first {len(parts):,} episodes. The rest")
        parts.append(Recording.of(spec, segment.rows, segment.decisions["action"], str(path)))

    try:
        setup.play(request, env_params, workers, step_timeout, keep)
    finally:
        if parts:
            native.write(path, whole := Recording.join(parts, str(path)))
    if not parts:
        raise InputError(f"The policy {wanted} plays no agent of this env. Choose another.")
    return whole
