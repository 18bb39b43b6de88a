"""The public names, arguments, settings and flags, one to a line.

python tests/surface.py    # adds the new ones to surface.txt, and never removes any
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pydantic
import typer

import paceline as pl
import paceline.rllib
from paceline.actors import episodes, evaluator
from paceline.algos.shared.exploration import Choice
from paceline.algos.shared.td import TDAgent
from paceline.cli import mlagents_flags
from paceline.cli.commands import app
from paceline.compat.rllib.names import table as table_of_rllib
from paceline.config import policies, run_settings
from paceline.core import events
from paceline.replay.recording import Recording
from paceline.tools import check, plan
from paceline.tools.sweeps import table
from paceline.tools.sweeps.plan import SweepSettings
from paceline.training import reports, trainer
from paceline.training.hooks import callbacks

FILE = Path(__file__).with_name("surface.txt")
RETURNED = [  # Users meet these, or give their fields, though they import none.
    trainer.Result,
    reports.Report,
    evaluator.Evaluation,
    episodes.Episode,
    events.Event,
    callbacks.RunHandle,
    check.Findings,
    table.Results,
    table.Trial,
    table.Run,
    plan.Plan,
    Choice,
    Recording,
    run_settings.SelfPlay,
    policies.Role,
    SweepSettings,
    run_settings.RunSettings,
]
BUILT_IN_METHODS = "value encoder_module encoder_input probabilities q_values q_value"
RLLIB_BASES = paceline.rllib.Algorithm, paceline.rllib.AlgorithmConfig
DOCUMENTED = {  # These have other methods too, which are for Paceline's own use.
    pl.Algorithm: "build create default_envs",
    pl.Agent: "act act_batch add_demos arrays learn live_settings pictures policy reset restore "
    "retrace save set set_goal_env step step_batch update wrap",
    pl.Buffer: "add add_batch add_episodes by_episode sample take_new transitions",
    pydantic.BaseModel: "",
    pl.Cadence: "segment_steps updates_per_step warmup_steps replay_size",
    pl.Simulator: "teams episode_limit resets_itself can_reseed reset step close draw_env_params",
    pl.JaxEnv: "max_episode_steps reset step",
    pl.Vectorized: "",
    pl.Spec: "from_spaces",
    pl.StepStatus: "FIRST MIDDLE TERMINATED TRUNCATED",
    pl.StepWriter: "add record",
    pl.VectorEnv: "call get_attr render reset set_attr step",
    table.Results: "best",
    Recording: "steps returns observation_space action_space",
}


def arguments(name, function):
    """Each has a line, and so have its place, if it may be given so, and its default."""
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            yield f"{name}({given.kind.description})"
        elif given.name != "self" and not given.name.startswith("_"):
            yield f"{name}({given.name})"
            if given.kind <= given.POSITIONAL_OR_KEYWORD:
                yield f"{name}({given.name}) at {place}"
            if isinstance(given.default, str | int | float | None):
                yield f"{name}({given.name}={given.default!r})"


def members(name, kind):
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"{name}({key}) setting" for key in kind.model_fields)
    elif kind in (pl.Spec, pl.StepWriter):  # Users do not call their constructors.
        pass
    elif dataclasses.is_dataclass(kind) and kind is not Recording:
        yield from (f"{name}.{x.name}" for x in dataclasses.fields(kind) if x.name[0] != "_")
    elif kind not in RETURNED and inspect.isfunction(kind.__init__):
        yield from arguments(name, kind.__init__)
    own = [base for base in kind.__mro__ if base.__module__.startswith("paceline")]
    listed = next((x.split() for base, x in DOCUMENTED.items() if base in kind.__mro__), None)
    if pl.Algorithm in own[1:]:
        return
    for key in {key for base in own for key in vars(base)} if listed is None else listed:
        if not key.startswith("_"):
            yield from described(f"{name}.{key}", inspect.getattr_static(kind, key))


def described(name, value):
    yield name
    value = getattr(value, "__func__", value)
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif inspect.isclass(value) and value.__module__.startswith("paceline"):
        yield from members(name, value)


def python_names():
    for name in set(dir(pl)) - {"__version__"}:
        yield from described(f"paceline.{name}", getattr(pl, name))
    for name in BUILT_IN_METHODS.split():
        yield from described(f"paceline.Agent.{name}", getattr(TDAgent, name))
    for kind in RETURNED:
        yield from members(kind.__name__, kind)
    for place in "paceline.rllib", "paceline.rllib.tune", "paceline.rllib.air":
        module = importlib.import_module(place)
        for name in module.__all__:
            value, path = getattr(module, name), f"{place}.{name}"
            is_variant = inspect.isclass(value) and issubclass(value, RLLIB_BASES)
            yield from [path] if is_variant and value not in RLLIB_BASES else described(path, value)
    for path, names in table_of_rllib.MODULES.items():
        if path:
            yield from (f"paceline.rllib.{path}{end}" for end in ("", *(f".{x}" for x in names)))


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"paceline {name}".strip()
        spellings = (x for given in command.params for x in given.opts if x.startswith("-"))
        yield from (" ".join(f"paceline {name} {flag}".split()) for flag in spellings)
    yield from (f"paceline mlagents {x}" for x in mlagents_flags.parser()._option_string_actions)


def now():
    return {*python_names(), *flags()}


def promised():
    return set(FILE.read_text().splitlines())


if __name__ == "__main__":
    FILE.write_text("\n".join(sorted(promised() | now())) + "\n")
