"""RLlib's `Algorithm`: wraps a `Trainer`, and advances it by one iteration for each `train()`."""

import collections
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from paceline.actors.episodes import Episode
from paceline.actors.evaluator import EvaluationRequest
from paceline.agents.agent import Agent
from paceline.compat.rllib import checkpoints, ranges, results, session, translation
from paceline.compat.rllib.checkpoints import Checkpoint
from paceline.compat.rllib.config import ALGORITHM_CLASSES, AlgorithmConfig, ResultConfig
from paceline.compat.rllib.options import note_no_effect
from paceline.compat.rllib.results import Totals
from paceline.errors import InputError
from paceline.runs.folder import StrPath
from paceline.tools.evaluate import EvaluationSetup
from paceline.training.reports import Report
from paceline.training.trainer import Trainer

_UNLIMITED_STEPS = 2**60


class _EpisodesByReport:
    """A callback that groups episodes by report, since training runs one report ahead."""

    def __init__(self) -> None:
        self._pending: list[Episode] = []
        self.by_report = collections.deque[list[Episode]]()

    def on_episode(self, episode: Episode) -> None:
        self._pending.append(episode)

    def on_report(self, report: Report) -> None:
        self.by_report.append(self._pending)
        self._pending = []


class Algorithm:
    _name: ClassVar[str | None] = None

    def __init__(
        self,
        config: AlgorithmConfig | Mapping[str, Any] | None = None,
        env: Any = None,
        logger_creator: Any = None,
        *,
        logdir: StrPath | None = None,
    ) -> None:
        """With a `logdir`, a run folder is written there."""
        if not isinstance(config, AlgorithmConfig):
            config = AlgorithmConfig.named(self._name).from_dict(config or {})
        if logger_creator is not None:
            note_no_effect("logger_creator", "train() returns each result")
        config = config.copy().environment(env).freeze()
        for path, _ in ranges.find(config.to_dict()):
            raise InputError(
                f"{ranges.name(path)} is a search range, and build makes a single run. Search it "
                f'with: tune.Tuner("{config.name}", param_space=config, run_config=air.RunConfig('
                'stop={"training_iteration": 10})).fit()'
            )
        self.config, self.logdir = config, logdir
        self._options = translation.checked(config.to_dict())
        self._reports: Iterator[Report] | None = None
        self._agent: Agent | None = None
        window = self._options["metrics_num_episodes_for_smoothing"]
        self._recent = collections.deque[Episode](maxlen=window)
        self._totals = Totals()
        self._start(None, self._totals)
        session.state.algorithms.add(self)

    @property
    def iteration(self) -> int:
        return self._totals.iterations

    training_iteration = iteration

    def train(self) -> dict[str, Any]:
        if self._reports is None:
            raise InputError("This algorithm has been stopped. Build another, and restore it.")
        before, began, new_episodes = self._totals, time.monotonic(), 0
        min_seconds = self._options["min_time_s_per_iteration"] or 0
        while True:
            try:
                report = next(self._reports)
            except BaseException:
                self._reports = None
                raise
            self._recent += (ended := self._episodes.by_report.popleft())
            new_episodes += len(ended)
            seconds = time.monotonic() - began
            if report.steps >= self._plan.min_first_steps and seconds >= min_seconds:
                break
        self._agent = None
        self._totals = now = Totals(
            iterations=before.iterations + 1,
            steps=self._restored.steps + report.steps,
            updates=self._restored.updates + report.updates,
            episodes=before.episodes + new_episodes,
            seconds=before.seconds + seconds,
        )
        returns, lengths = [x.total_reward for x in self._recent], [x.length for x in self._recent]
        stats = results.episode_stats(returns, lengths, new_episodes)
        result = results.training_result(before, now, self._plan.batching, stats, report.metrics)
        result["config"] = ResultConfig(self.config.to_dict())
        if (interval := self._options["evaluation_interval"]) and not self.iteration % interval:
            result["evaluation"] = self._evaluate()
        return result

    def evaluate(self) -> dict[str, Any]:
        result = self._evaluate()
        return result | {"evaluation": result}

    def compute_single_action(
        self,
        observation: Any,
        state: Any = None,
        *,
        explore: bool | None = None,
        full_fetch: bool = False,
        policy_id: str = results.POLICY,
        prev_action: Any = None,
        prev_reward: Any = None,
        info: Any = None,
        unsquash_action: bool | None = None,
        clip_action: bool | None = None,
    ) -> Any:
        """With `state` or `full_fetch`, returns (action, state, {}). Zeros are the first state."""
        if policy_id != results.POLICY:
            raise InputError(f"There is no policy {policy_id!r}. The only one is {results.POLICY}.")
        if unsquash_action is False:
            raise InputError("unsquash_action=False is not supported: actions are in env units.")
        if clip_action is False:
            note_no_effect("clip_action=False", "an action is always inside its space")
        agent, explores = self.agent, self._options["explore"] if explore is None else explore
        if agent.memory and state is None:
            raise InputError("This policy is recurrent. Start with state=algo.get_initial_state().")
        memory = np.asarray(state[0], np.float32) if agent.memory else None
        mask = (info or {}).get("action_mask")
        action, memory = agent.step(observation, memory, mask, not explores)
        if state or full_fetch:
            return action, [memory] if agent.memory else [], {}
        return action

    def get_initial_state(self) -> list[Any]:
        return [np.zeros(self.agent.memory, np.float32)] if self.agent.memory else []

    @property
    def agent(self) -> Agent:
        """The Paceline agent, as of the latest iteration."""
        if self._agent is None:
            (self._agent,) = self._trainer.snapshot().values()
        return self._agent

    def save(self, checkpoint_dir: StrPath | None = None) -> Checkpoint:
        """Each iteration gets its own subfolder, so that earlier checkpoints are kept."""
        parent = checkpoint_dir or Path("runs", f"{self.config.name}-{secrets.token_hex(4)}")
        return self.save_to_path(Path(parent, checkpoints.name_at(self.iteration)))

    def save_to_path(self, path: StrPath | None = None) -> Checkpoint:
        if path is None:
            return self.save()
        return checkpoints.write(path, self.agent, self.config, self._totals)

    def restore(self, checkpoint_path: StrPath) -> None:
        """As in RLlib, the replay buffer starts empty."""
        stored, running = checkpoints.read(checkpoint_path), self._trainer
        self._start(stored.weights, stored.totals)
        running.close()
        self._recent.clear()

    restore_from_path = restore

    @classmethod
    def from_checkpoint(cls, checkpoint: StrPath) -> "Algorithm":
        """Imports the env that the checkpoint names. For a registered one, `register_env` first."""
        stored = checkpoints.read(checkpoint)
        algorithm: Algorithm = stored.config().build()
        algorithm.restore(stored.weights.parent)
        return algorithm

    def stop(self) -> None:
        """End the workers. This also happens when the algorithm is garbage collected."""
        self._reports = None
        self._trainer.close()

    def __getattr__(self, name: str) -> Any:
        hint = "Use compute_single_action, or algo.agent. " if name.startswith("get_") else ""
        raise AttributeError(f"An Algorithm has no {name} here. {hint}See docs/rllib.md.")

    def _start(self, weights: Path | None, totals: Totals) -> None:
        """Make a new trainer, which counts on from `totals`. Nothing changes if this fails."""
        plan = translation.translate(self.config.name, self._options, totals.steps)
        env, kwargs = session.env_for(self._options, plan.workers, plan.envs_per_worker)
        settings: dict[str, Any] = plan.settings | {
            "env_kwargs": kwargs,
            "initialize_from": weights,
            "steps": _UNLIMITED_STEPS,
            "callbacks": (episodes := _EpisodesByReport()),
            "save_replay": False,
        }
        if session.state.address and not settings.get("offline") and settings["workers"]:
            settings["cluster"] = session.state.address
        # Offline, `Trainer` warns of an epsilon that it is given. RLlib's default is not the user's
        # choice, and compute_single_action still explores by it, so it is set afterwards.
        is_chosen = self._options.get("epsilon") or self._options.get("exploration_config")
        epsilon = settings.pop("epsilon", None) if "offline" in settings and not is_chosen else None
        out = None if weights else self.logdir
        with translation.errors_with_rllib_names(self.config.name):
            self._trainer = Trainer(env, out=out, force=bool(out), progress=False, **settings)
        if epsilon is not None:
            self._trainer.agent.set(epsilon=epsilon)
        self._plan, self._episodes, self._restored, self._totals = plan, episodes, totals, totals
        self._reports, self._agent = iter(self._trainer), None

    def _evaluate(self) -> dict[str, Any]:
        overrides = self._options["evaluation_config"]
        env_config = self._options["env_config"] | (overrides.get("env_config") or {})
        options = self._options | overrides | {"env_config": env_config}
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
        env, kwargs = session.env_for(options, self._plan.workers, self._plan.envs_per_worker)
        workers, timeout = (self._plan.settings.get(key) for key in ("workers", "step_timeout"))
        setup = EvaluationSetup(self.agent, env, "last", None, kwargs, None)
        played = setup.play(request, None, workers, timeout)
        stats = results.episode_stats(played.returns, played.lengths, len(played.returns))
        return results.evaluation_result(stats)


def _class_for(name: str) -> type[Algorithm]:
    ALGORITHM_CLASSES[name] = type(name, (Algorithm,), {"_name": name, "__module__": __name__})
    return ALGORITHM_CLASSES[name]


PPO, A2C, A3C, DQN = map(_class_for, ("PPO", "A2C", "A3C", "DQN"))
SimpleQ, SAC, DreamerV3 = map(_class_for, ("SimpleQ", "SAC", "DreamerV3"))
