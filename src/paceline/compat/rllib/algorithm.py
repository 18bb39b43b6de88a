"""RLlib's `Algorithm`: wraps a `Trainer`, and advances it by one iteration for each `train()`."""

import functools
import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from paceline.actors.evaluator import DEFAULT_MAX_STEPS, EvaluationRequest
from paceline.agents.agent import Agent
from paceline.compat.rllib import checkpoints, encoding, ranges, results, sampling, session
from paceline.compat.rllib.callbacks import Callbacks
from paceline.compat.rllib.checkpoints import Checkpoint
from paceline.compat.rllib.config import AlgorithmConfig, ResultConfig
from paceline.compat.rllib.envs.episode import EpisodeSummary
from paceline.compat.rllib.envs.hooks import EnvReport
from paceline.compat.rllib.envs.layout import DEFAULT_POLICY
from paceline.compat.rllib.envs.simulators import AGENT_STEPS, ENV_STEPS
from paceline.compat.rllib.inference import Policy, scripted_module
from paceline.compat.rllib.metrics import MetricsLogger
from paceline.compat.rllib.options import note, note_no_effect
from paceline.compat.rllib.results import Totals
from paceline.compat.rllib.translating import plan
from paceline.compat.rllib.worker_set import WorkerSet
from paceline.errors import InputError, suggestion
from paceline.runs.folder import StrPath
from paceline.tools.evaluate import EvaluationSetup
from paceline.training.policy_map import only
from paceline.training.reports import Report
from paceline.training.trainer import Trainer

_UNLIMITED_STEPS = 2**60


class TrialStart(NamedTuple):
    """How a `Tuner` starts a trial's algorithm, or continues it."""

    config_key: str = ""
    """From `encoding.remember`, in the process that has the config's own objects."""
    checkpoint: StrPath | None = None
    """To start from. No run folder is then written."""
    resumes: bool = False
    """Whether to continue the run in `logdir`, with its replay buffer."""
    pause_at: tuple[str, float] | None = None
    """A key of the results, and its value. If that counts steps, training does not run past it."""


class Algorithm:
    _name: ClassVar[str | None] = None
    _totals: Totals
    _agents: dict[str, Agent] | None

    def __init__(
        self,
        config: AlgorithmConfig | Mapping[str, Any] | None = None,
        env: Any = None,
        logger_creator: Any = None,
        *,
        logdir: StrPath | None = None,
        _start: TrialStart = TrialStart(),  # noqa: B008
    ) -> None:
        """With a `logdir`, a run folder is written there."""
        if not isinstance(config, AlgorithmConfig):
            config = AlgorithmConfig.named(self._name).from_dict(config or {})
        if logger_creator is not None:
            note_no_effect("logger_creator", "train() returns each result")
        config = config.copy().environment(env).freeze()
        ranges.refuse_any(config)
        self.config, self.logdir, self._trial = config, logdir, _start
        self._options = plan.checked(config.to_dict())
        self._config_key = _start.config_key or encoding.remember(config.to_dict())
        self._hooks, self.metrics = Callbacks.of(self._options).instantiate(), MetricsLogger()
        self._reports: Iterator[Report] | None = None
        self._layout = sampling.find_layout(config.name, self._options)
        self._recent = self._new_window(self._options["metrics_num_episodes_for_smoothing"])
        stored = checkpoints.read(_start.checkpoint) if _start.checkpoint else None
        self._start(stored and stored.weights, stored.totals if stored else Totals())
        session.state.algorithms.add(self)
        self._call("on_algorithm_init")

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        return AlgorithmConfig.named(cls._name)()

    @property
    def iteration(self) -> int:
        return self._totals.iterations

    training_iteration = iteration

    # Training and evaluating

    def train(self) -> dict[str, Any]:
        if self._reports is None:
            raise InputError("This algorithm has been stopped. Build another, and restore it.")
        if self._has_new_weights:
            self._restart_from_agents()
        before, began, reports = self._totals, time.monotonic(), list[Report]()
        min_seconds = self._options["min_time_s_per_iteration"] or 0
        while True:
            reports.append(report := self._next_report())
            seconds = time.monotonic() - began
            if report.steps >= self._plan.min_first_steps and seconds >= min_seconds:
                break
        stats, self._agents = self._recent.take_stats(), None
        steps, agent_steps = self._restored.steps + report.steps, 0
        if self._layout.shares:  # A report counts only the steps of the agents that learn.
            steps = before.steps + _total(reports, ENV_STEPS)
            agent_steps = before.agent_steps + _total(reports, AGENT_STEPS)
        updates, episodes = self._restored.updates + report.updates, stats["num_episodes"]
        counts = steps, updates, before.episodes + episodes, before.seconds + seconds, agent_steps
        run_steps = report.steps if self._trainer.out else 0
        self._totals = now = Totals(before.iterations + 1, *counts, run_steps)
        policies = self._plan.settings.get("policies", {DEFAULT_POLICY: {}})
        learning = [name for name, entry in policies.items() if not entry.get("frozen")]
        metrics = report.metrics | {"run_steps": run_steps}
        result = results.training_result(before, now, self._plan.batching, stats, metrics, learning)
        result["config"] = ResultConfig(self.config.to_dict())
        if (interval := self._options["evaluation_interval"]) and not self.iteration % interval:
            result["evaluation"] = self._evaluate()
        self.metrics.result = result
        self._call("on_train_result", result=result)
        self.metrics.reduce_into(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        result = self._evaluate()
        return result | {"evaluation": result}

    def stop(self) -> None:
        """End the workers. This also happens when the algorithm is garbage collected."""
        self._reports = None
        self._trainer.close()

    # Acting

    @property
    def agents(self) -> dict[str, Agent]:
        """The Paceline agents by policy, as of the latest iteration."""
        if self._agents is None:
            found = self._trainer.snapshot()
            is_single = len(found) == 1 and not self._layout.shares
            self._agents = {DEFAULT_POLICY: only(found)} if is_single else found
        return self._agents

    @property
    def agent(self) -> Agent:
        """Of an algorithm with one policy."""
        return only(self.agents)

    def compute_single_action(
        self,
        observation: Any,
        state: Any = None,
        *,
        explore: bool | None = None,
        full_fetch: bool = False,
        policy_id: str = DEFAULT_POLICY,
        prev_action: Any = None,
        prev_reward: Any = None,
        info: Any = None,
        unsquash_action: bool | None = None,
        clip_action: bool | None = None,
    ) -> Any:
        """With `state` or `full_fetch`, returns (action, state, {}). Zeros are the first state."""
        if unsquash_action is False:
            raise InputError("unsquash_action=False is not supported: actions are in env units.")
        if clip_action is False:
            note_no_effect("clip_action=False", "an action is always inside its space")
        agent = self._agent(policy_id)
        explores = self._options["explore"] if explore is None else explore
        if agent.memory and state is None:
            raise InputError("This policy is recurrent. Start with state=algo.get_initial_state().")
        memory = np.asarray(state[0], np.float32) if agent.memory else None
        mask = (info or {}).get("action_mask")
        action, memory = agent.step(observation, memory, mask, not explores)
        if state or full_fetch:
            return action, [memory] if agent.memory else [], {}
        return action

    def compute_actions(self, observations: Mapping[Any, Any], **options: Any) -> dict[Any, Any]:
        """By agent, all from one policy."""
        return {key: self.compute_single_action(x, **options) for key, x in observations.items()}

    def get_initial_state(self) -> list[Any]:
        return self.get_policy().get_initial_state()

    def get_policy(self, policy_id: str = DEFAULT_POLICY) -> Policy:
        """It always acts with the weights of the latest iteration."""
        agent = functools.partial(self._agent, policy_id)
        return Policy(agent, self._options["explore"], self._note_new_weights)

    def get_module(self, module_id: str = DEFAULT_POLICY) -> Any:
        if spec := self._layout.scripted.get(module_id):
            return scripted_module(self._options, module_id, spec)
        return self.get_policy(module_id).module()

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        return {name: self.get_policy(name).get_weights() for name in policies or self.agents}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        for name, own in weights.items():
            self.get_policy(name).set_weights(own)

    def export_policy_model(
        self, export_dir: StrPath, policy_id: str = DEFAULT_POLICY, onnx: int | None = None
    ) -> None:
        self.get_policy(policy_id).export_model(export_dir, onnx)

    @property
    def workers(self) -> WorkerSet:
        policies = {name: self.get_policy(name) for name in self.agents}
        return WorkerSet(policies, plan.worker_count(self.config.name, self._options))

    env_runner_group = workers

    @property
    def env_runner(self) -> Any:
        return self.workers.local_worker()

    # Saving

    def save(self, checkpoint_dir: StrPath | None = None) -> Checkpoint:
        """Each iteration gets its own subfolder, so that earlier checkpoints are kept."""
        parent = checkpoint_dir or Path("runs", f"{self.config.name}-{secrets.token_hex(4)}")
        return self.save_to_path(Path(parent, checkpoints.name_at(self.iteration)))

    def save_to_path(self, path: StrPath | None = None) -> Checkpoint:
        if path is None:
            return self.save()
        state = self.agents, self.config, self._totals, self._layout, self._config_key
        return checkpoints.write(path, *state)

    def restore(self, checkpoint_path: StrPath) -> None:
        """As in RLlib, the replay buffer starts empty."""
        stored, running = checkpoints.read(checkpoint_path), self._trainer
        self._start(stored.weights, stored.totals)
        running.close()
        self._recent = self._new_window(self._options["metrics_num_episodes_for_smoothing"])
        self._call("on_checkpoint_loaded")

    save_checkpoint = save_to_path
    restore_from_path = load_checkpoint = restore

    @classmethod
    def from_checkpoint(cls, checkpoint: StrPath, **options: Any) -> "Algorithm":
        """Imports the env that the checkpoint names. For a registered one, `register_env` first.

        `options`, such as `policy_mapping_fn`, take the place of the stored ones.
        """
        stored = checkpoints.read(checkpoint)
        config, start = stored.config(**options), TrialStart(checkpoint=stored.weights.parent)
        algorithm: Algorithm = config.algo_class(config, _start=start)
        algorithm._call("on_checkpoint_loaded")
        return algorithm

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"An Algorithm has no {name} here. See docs/rllib.md.")

    def _agent(self, policy: str) -> Agent:
        if str(policy) not in self.agents:
            hint = suggestion(str(policy), self.agents)
            raise InputError(f"There is no policy {policy!r} with weights. {hint}")
        return self.agents[str(policy)]

    def _call(self, hook: str, **arguments: Any) -> None:
        for function in self._hooks.get(hook, ()):
            function(algorithm=self, metrics_logger=self.metrics, **arguments)

    def _continue_after(self, earlier: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For a trial: count on from those of its `earlier` results that its weights include."""
        if self._trial.checkpoint:
            return [x for x in earlier if x["training_iteration"] <= self.iteration]
        saved = self._env_reports.first_step
        kept = [x for x in earlier if 0 < x["paceline"]["run_steps"] <= saved]
        if kept:
            keys = "training_iteration", "timesteps_total", "episodes_total", "time_total_s"
            iterations, steps, episodes, seconds = (kept[-1][key] for key in keys)
            agent_steps = kept[-1]["agent_timesteps_total"] if self._layout.shares else 0
            updates = kept[-1]["paceline"]["updates"]
            self._totals = Totals(iterations, steps, updates, episodes, seconds, agent_steps, saved)
        return kept

    def _new_window(self, size: int | None) -> sampling.RecentEpisodes:
        return sampling.RecentEpisodes(size, self._options["keep_per_episode_custom_metrics"])

    def _next_report(self) -> Report:
        reports, self._reports = self._reports, None  # If this fails, the run is over.
        assert reports is not None
        report, self._reports = next(reports), reports
        self._recent.add(self._env_reports.groups.popleft())
        return report

    def _note_new_weights(self) -> None:
        self._has_new_weights = True

    def _restart_from_agents(self) -> None:
        if not self._plan.batching.is_on_policy:
            note("After set_weights, as after restore, the replay buffer starts empty.")
        running = self._trainer
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, checkpoints.AGENTS)
            checkpoints.write_agents(path, self.agents, bool(self._layout.shares))
            self._start(path, self._totals)
        running.close()

    def _start(self, weights: Path | None, totals: Totals) -> None:
        """Make a new trainer, which counts on from `totals`. Nothing changes if this fails."""
        name, options, trial = self.config.name, self._options, self._trial
        new = plan.translate(name, options, totals.steps, self._layout)
        env, kwargs = sampling.env_for(name, options, self._layout)
        reports = sampling.ReportsByIteration(bool(self._layout.shares or Callbacks.of(options)))
        out = None if weights else self.logdir
        # An iteration that lasts a given time has no known number of steps to stop at.
        pause_at = trial.pause_at if out and not options["min_time_s_per_iteration"] else None
        settings: dict[str, Any] = new.settings | {
            "env_kwargs": kwargs,
            "initialize_from": weights,
            "steps": _UNLIMITED_STEPS,
            "callbacks": reports,
            "save_replay": trial.resumes,
            "stop": new.stop_for(*pause_at) if pause_at else {},
            "resume": bool(out) and trial.resumes,
            "force": bool(out) and not trial.resumes,
        }
        if session.state.address and not settings.get("offline") and settings["workers"]:
            settings["cluster"] = session.state.address
        # Offline, `Trainer` warns of an epsilon that it is given. RLlib's default is not the user's
        # choice, and compute_single_action still explores by it, so it is set afterwards.
        is_chosen = options.get("epsilon") or options.get("exploration_config")
        epsilon = settings.pop("epsilon", None) if "offline" in settings and not is_chosen else None
        with plan.errors_with_rllib_names(name):
            self._trainer = Trainer(env, out=out, progress=False, **settings)
        if epsilon is not None:
            self._trainer.agent.set(epsilon=epsilon)
        self._plan, self._env_reports = new, reports
        self._restored = self._totals = totals._replace(run_steps=0)
        self._reports, self._has_new_weights = iter(self._trainer), False
        self._agents = None

    def _evaluate(self) -> dict[str, Any]:
        self._call("on_evaluate_start")
        name, overrides = self.config.name, self._options["evaluation_config"]
        env_config = self._options["env_config"] | (overrides.get("env_config") or {})
        options = self._options | overrides | {"env_config": env_config}
        if self._layout.shares:  # Only the env itself can sum up an episode that is cut off.
            options["horizon"] = options["horizon"] or DEFAULT_MAX_STEPS
        count = options["evaluation_duration"]
        in_steps = options["evaluation_duration_unit"] == "timesteps"
        length = {"episodes": 1, "least_steps": count} if in_steps else {"episodes": count}
        request = EvaluationRequest(
            **length,
            seed=self._totals.steps % 2**30,
            max_steps=options["horizon"],
            sample=options["explore"],
            cap_setting="evaluation_config's horizon",
        )
        env, kwargs = sampling.env_for(name, options, self._layout)
        given, sent = plan.worker_settings(name, options), list[EnvReport]()
        setup = EvaluationSetup(self.agents, env, "last", None, kwargs, None)
        limits = given["workers"], given.get("step_timeout")
        played = setup.play(request, None, *limits, on_message=sent.append)
        if sum(getattr(x, "episode", None) is not None for x in sent) != len(played.returns):
            summaries = map(EpisodeSummary, played.returns, played.lengths)
            sent = [EnvReport(0, summary, []) for summary in summaries]
        (window := self._new_window(None)).add(sent)
        result = results.evaluation_result(window.take_stats())
        self._call("on_evaluate_end", evaluation_metrics=result)
        return result


def _total(reports: list[Report], key: str) -> int:
    return round(sum(report.metrics.get(f"info/{key}", 0) for report in reports))


def get_trainable_cls(trainable_name: str) -> type:
    return AlgorithmConfig.named(trainable_name)().algo_class


def _class_for(name: str) -> type[Algorithm]:
    return type(name, (Algorithm,), {"_name": name, "__module__": __name__})


PPO, A2C, A3C, DQN = map(_class_for, ("PPO", "A2C", "A3C", "DQN"))
SimpleQ, SAC, DreamerV3 = map(_class_for, ("SimpleQ", "SAC", "DreamerV3"))
