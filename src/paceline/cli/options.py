"""The commands' flags. Numbers are kept as text, so that 1e6 and 23h can be parsed later."""

from typing import Annotated, Any

from typer import Argument, Option

from paceline.errors import InputError


def _text(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


def _argument(help: str, metavar: str) -> Any:
    return Argument(help=help, metavar=metavar, show_default=False)


_ENV_HELP = (
    "A Gymnasium id, module:callable, path/file.py:callable, vector:ENV, envpool:ID, gymnax:ID, "
    "jax:module:callable, unity:PATH or godot:PATH."
)
_ALGOS = (
    "ppo (the default), a2c, impala, poca, dqn, simpleq, sac, td3, dreamerv3, bc, iql, or "
    "module:Class."
)

_OPTIONAL_ENV_HELP = f"{_ENV_HELP} --config or --resume can supply it."

Env = Annotated[str, _argument(_ENV_HELP, "ENV")]
OptionalEnv = Annotated[str | None, _argument(_OPTIONAL_ENV_HELP, "[ENV]")]
Run = Annotated[str, _argument("A run folder.", "RUN")]
RunOrAgent = Annotated[str, _argument("A run folder, or a saved agent's file.", "RUN")]
Runs = Annotated[list[str], _argument("Runs, sweeps, or folders of them.", "RUN...")]
Algo = Annotated[str | None, _text(_ALGOS, "NAME")]
Steps = Annotated[str | None, _text("Steps in all, summed over envs, such as 1e6.", "N")]
MaxTime = Annotated[str | None, _text("Save and stop after this long, such as 23h.", "TIME")]
Seed = Annotated[str | None, _text("0 by default.", "S")]
Envs = Annotated[str | None, _text("Copies of the env.", "N")]
Workers = Annotated[str | None, _text("Processes for the envs; 0 keeps them in this one.", "N")]
Pace = Annotated[str | None, _text("exact (the default), realtime or serial.", "PACE", "--pace")]
Precision = Annotated[
    str | None, _text("float32 (the default), or bfloat16 for matrix products.", "TYPE")
]
EnvArgs = Annotated[
    list[str] | None, _text("An argument for the env. Repeatable.", "KEY=VALUE", "--env-arg")
]
Wrappers = Annotated[
    list[str] | None,
    _text("A wrapper for the env, such as 'TimeLimit(100)'. Repeatable.", "NAME", "--wrapper"),
]
FrameStack = Annotated[str | None, _text("Show the agent this many of the latest frames.", "N")]
ClipRewards = Annotated[bool, Option("--clip-rewards", help="Learn from rewards clipped at 1.")]
ObsKeys = Annotated[str | None, _text("The keys of a Dict observation to read.", "KEY,KEY")]
Config = Annotated[str | None, _text("A YAML settings file, such as a run's config.yaml.", "FILE")]
Sets = Annotated[
    list[str] | None, _text("Any setting, such as lr=3e-4. Repeatable.", "KEY=VALUE", "--set")
]
StepTimeout = Annotated[str | None, _text("Replace an env stuck for this long (60).", "SECONDS")]
StartupTimeout = Annotated[str | None, _text("For the constructor and first reset.", "SECONDS")]
EvalEvery = Annotated[str | None, _text("Evaluate this often, and keep the best agent.", "STEPS")]
EvalEnv = Annotated[str | None, _text("The env to evaluate on. By default, ENV.", "ENV")]
EvalEnvArgs = Annotated[
    list[str] | None, _text("An argument for that env. Repeatable.", "KEY=VALUE", "--eval-env-arg")
]
EvalVideo = Annotated[str | None, _text("Record evaluations, as gif, mp4 or webm.", "KIND")]
Track = Annotated[list[str] | None, _text("Also log to mlflow or wandb. Repeatable.", "NAME")]
InitializePartly = Annotated[
    bool, Option("--initialize-partly", help="Take only those of its weights that fit.")
]
InitializeFrom = Annotated[str | None, _text("Start from this run's weights.", "RUN")]
Demos = Annotated[list[str] | None, _text("An episode file or folder. Repeatable.", "PATH")]
Episodes = Annotated[str, Option(metavar="N", help="How many to play.")]
OtherEnv = Annotated[str | None, _text("In place of the run's own.", "ENV", "--env")]
Checkpoint = Annotated[str, Option(metavar="C", help="last, best or a step.")]
Sample = Annotated[bool, Option("--sample", help="Sample actions, as in training.")]
MaxSteps = Annotated[str | None, _text("Cap each episode.", "N")]
Policy = Annotated[str | None, _text("If the run has several.", "NAME")]
Cluster = Annotated[str | None, _text("A Ray cluster to join: HOST:PORT, or auto.", "ADDRESS")]
Device = Annotated[
    str | None, _text("cpu, gpu or gpu:N. By default a GPU, if JAX has one.", "DEVICE", "--device")
]
NoPreset = Annotated[bool, Option("--no-preset", help="Ignore tuned settings for well-known envs.")]
Out = Annotated[str | None, _text("The run folder. By default a new one under runs/.", "DIR")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it.")]
Force = Annotated[bool, Option("--force", help="Move the run in --out aside, and start again.")]
Callbacks = Annotated[
    list[str] | None, _text("Your own, as module:callable. Repeatable.", "NAME", "--callback")
]
Video = Annotated[str | None, _text("Record a video, as .gif, .mp4 or .webm.", "FILE")]
Form = Annotated[str | None, _text("plain, unity or godot.", "FORM", "--form")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def settings(sets: list[str] | None, env_args: list[str] | None, **flags: object) -> dict[str, Any]:
    """The flags that were given and the --set pairs, as one dict."""
    from paceline.settings.text import read_pairs

    given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    if env_args:
        given["env_kwargs"] = read_pairs(env_args, "--env-arg")
    pairs = read_pairs(sets or [], "--set")
    for key in pairs.keys() & given.keys():
        raise InputError(f"{key} is given both by --set and by its own flag. Keep one.")
    for key in pairs.keys() & {"out", "resume", "force", "config", "progress"}:
        raise InputError(f"{key} is not a setting. See the flags in 'paceline train --help'.")
    return given | pairs
