"""The subcommands. Each is a thin call to a Python function, mostly of the same name."""

from typing import Annotated, Any

import typer

import paceline
from paceline.cli import options
from paceline.display import console
from paceline.display.units import counted, number

app = typer.Typer(
    help="Train reinforcement-learning agents on your own simulator.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        _print(f"paceline {paceline.__version__}")
        raise typer.Exit


@app.command("plan", help="Time the env and the update briefly, and predict what train would do.")
@app.command("train", help="Train an agent, and write a run folder.")
def train_or_plan(
    context: typer.Context,
    env: options.OptionalEnv = None,
    algo: options.Algo = None,
    steps: options.Steps = None,
    max_time: options.MaxTime = None,
    seed: options.Seed = None,
    envs: options.Envs = None,
    workers: options.Workers = None,
    cluster: options.Cluster = None,
    device: options.Device = None,
    pace: options.Pace = None,
    precision: options.Precision = None,
    env_args: options.EnvArgs = None,
    wrappers: options.Wrappers = None,
    frame_stack: options.FrameStack = None,
    clip_rewards: options.ClipRewards = False,
    obs_keys: options.ObsKeys = None,
    config: options.Config = None,
    sets: options.Sets = None,
    no_preset: options.NoPreset = False,
    step_timeout: options.StepTimeout = None,
    eval_every: options.EvalEvery = None,
    eval_env: options.EvalEnv = None,
    eval_env_args: options.EvalEnvArgs = None,
    eval_video: options.EvalVideo = None,
    track: options.Track = None,
    demos: options.Demos = None,
    out: options.Out = None,
    resume: options.Resume = False,
    force: options.Force = False,
    initialize_from: options.InitializeFrom = None,
    initialize_partly: options.InitializePartly = False,
    callbacks: options.Callbacks = None,
) -> None:
    """Both commands take the same flags, so that any train command can also be planned."""
    from paceline.config.resolving import resolve
    from paceline.runs.folder import unused_path
    from paceline.settings.text import read_pairs

    # Every other parameter is a setting of the same name.
    not_settings = {"sets", "env_args", "eval_env_args", "no_preset"}
    not_settings |= {"config", "out", "resume", "force"}
    flags = {key: x for key, x in context.params.items() if key not in not_settings}
    flags = {key: None if x in (False, (), []) else x for key, x in flags.items()}
    if eval_env_args:
        flags["eval_env_kwargs"] = read_pairs(eval_env_args, "--eval-env-arg")
    settings = options.settings(sets, env_args, preset=False if no_preset else None, **flags)
    if context.info_name == "plan":
        if out or resume or force:
            console.warn("plan writes nothing and predicts a whole run, whatever --out holds.")
        _print(str(paceline.plan(config=config, **settings)))
        return
    if out is None and not (resume or force):
        resolved = resolve(None, None, settings, config)
        out = str(unused_path(resolved.source.name or "offline", resolved.title))
    paceline.train(out=out, resume=resume, force=force, config=config, **settings)


@app.command()
def evaluate(
    run: options.RunOrAgent,
    episodes: options.Episodes = "10",
    seed: options.Seed = None,
    env: options.OtherEnv = None,
    env_args: options.EnvArgs = None,
    wrappers: options.Wrappers = None,
    checkpoint: options.Checkpoint = "last",
    sample: options.Sample = False,
    max_steps: options.MaxSteps = None,
    step_timeout: options.StepTimeout = None,
    json: options.Json = False,
    video: options.Video = None,
) -> None:
    """Play whole episodes with a trained agent."""
    numbers = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    given = options.settings(
        None, env_args, step_timeout=step_timeout, wrappers=wrappers or None, **numbers
    )
    result = paceline.evaluate(run, env, checkpoint=checkpoint, sample=sample, video=video, **given)
    text = (
        f"Return {number(result.return_mean)} +/- {number(result.return_std)} over "
        f"{counted(len(result.returns), 'episode')} (from {number(min(result.returns))} to "
        f"{number(max(result.returns))})" + (f", {result.capped} capped" if result.capped else "")
    )
    if result.success_rate is not None:
        text += f", success {result.success_rate:.0%}"
    for name, policy in result.policies.items():
        text += f"\n  {name}: {number(policy.return_mean)} +/- {number(policy.return_std)}"
    if video:
        text += f"\nWrote {video}"
    _print(result.to_json() if json else text)


@app.command()
def record(
    run: options.Run,
    out: Annotated[str, typer.Option(metavar="PATH", help="The episode file to write.")],
    episodes: options.Episodes = "10",
    seed: options.Seed = None,
    env: options.OtherEnv = None,
    env_args: options.EnvArgs = None,
    wrappers: options.Wrappers = None,
    checkpoint: options.Checkpoint = "last",
    sample: options.Sample = False,
    max_steps: options.MaxSteps = None,
    policy: options.Policy = None,
    step_timeout: options.StepTimeout = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a trained agent's play as an episode file, for --demos."""
    numbers = {"episodes": episodes, "seed": seed, "max_steps": max_steps}
    given = options.settings(
        None, env_args, step_timeout=step_timeout, wrappers=wrappers or None, **numbers
    )
    given |= {"checkpoint": checkpoint, "sample": sample, "policy": policy, "force": force}
    returns = (recorded := paceline.record(run, out, env, **given)).returns
    _print(
        f"Wrote {out}: {recorded.steps:,} steps in {counted(len(returns), 'episode')}, with mean "
        f"return {number(sum(returns) / max(1, len(returns)))}"
    )


@app.command()
def check(
    env: options.Env,
    env_args: options.EnvArgs = None,
    wrappers: options.Wrappers = None,
    steps: Annotated[str | None, typer.Option(metavar="N", help="Stop after this many.")] = None,
    max_time: Annotated[str | None, typer.Option(metavar="TIME", help="20 s by default.")] = None,
    step_timeout: options.StepTimeout = None,
    startup_timeout: options.StartupTimeout = None,
) -> None:
    """Play an env at random, and report what would spoil training. Exits with 1 if anything."""
    timeouts = {"step_timeout": step_timeout, "startup_timeout": startup_timeout}
    given = options.settings(None, env_args, steps=steps, max_time=max_time, **timeouts)
    findings = paceline.check(env, wrappers=wrappers or (), **given)
    _print(str(findings))
    raise typer.Exit(0 if findings.ok else 1)


@app.command()
def status(
    run: options.Run,
    stacks: Annotated[bool, typer.Option("--stacks", help="Show where each process is.")] = False,
    json: options.Json = False,
) -> None:
    """Say whether a run is alive, how far it has come, and what each process is doing."""
    from paceline.runs.status import describe

    state = paceline.status(run)
    _print(state if json else describe(state, stacks))


@app.command()
def report(
    runs: options.Runs,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="report.html by default.")] = None,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write metrics as CSV.")] = None,
) -> None:
    """Draw and compare runs, in one HTML file that works offline."""
    written = paceline.report(*runs, out=out, csv=csv)
    _print(f"Wrote {written} and {csv}" if out and csv else f"Wrote {written}")


@app.command()
def export(
    run: options.Run,
    out: Annotated[str, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    form: options.Form = None,
    sample: options.Sample = False,
    checkpoint: options.Checkpoint = "last",
    policy: options.Policy = None,
) -> None:
    """Write an agent as one ONNX file, checked against the agent itself."""
    choices: dict[str, Any] = {"form": form, "checkpoint": checkpoint, "policy": policy}
    _print(f"Wrote {paceline.export(run, out, sample=sample, **choices)}")


@app.command(
    add_help_option=False,
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
    },
)
def mlagents(context: typer.Context) -> None:
    """Train a Unity game, with the trainer file and the flags of mlagents-learn."""
    from paceline.cli import mlagents_flags
    from paceline.compat.mlagents.learn import learn

    learn(*mlagents_flags.parse(context.args))


@app.command()
def sweep(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Settings, and what to search.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The sweep's folder.")],
    sets: options.Sets = None,
    cluster: options.Cluster = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue it, or start it.")] = False,
    force: options.Force = False,
) -> None:
    """Train with many settings and seeds, and rank the results."""
    given = options.settings(sets, None, cluster=cluster)
    paceline.sweep(config=file, out=out, resume=resume, force=force, **given)


@app.command()
def rllib(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A tuned example, in YAML.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="Where its experiments go.")] = "runs",
) -> None:
    """Run the experiments in a file that was written for 'rllib train file'."""
    from paceline.compat.rllib.tuning.tuned_examples import run_file

    run_file(file, out)


@app.command()
def stop(run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a sweep.")]) -> None:
    """Have a run save and end, as Ctrl-C would, and wait until it has."""
    _print(paceline.stop(run))


@app.command()
def dashboard(
    runs: options.Runs,
    port: Annotated[str | None, typer.Option(metavar="N", help="0 takes a free one.")] = None,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
) -> None:
    """Watch and steer runs in a browser, until Ctrl-C. The runs do not depend on it."""
    from paceline.tools.dashboard.server import serve

    serve(runs, port, opens_browser=not no_browser)


@app.command("set")
def set_settings(
    run: options.Run,
    pairs: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", show_default=False)],
) -> None:
    """Change live settings of a run, such as lr=1e-4, from its next update on."""
    from paceline.settings.text import read_pairs

    _print(paceline.set(run, **read_pairs(pairs, "set")))


def _print(result: str | dict[str, Any]) -> None:
    """Waits up to a minute for a slow reader: unlike progress, a result should not be dropped."""
    if not isinstance(result, str):
        from paceline.runs.folder import to_json

        result = to_json(result).rstrip()
    console.out.line(result)
    console.out.flush(60)
