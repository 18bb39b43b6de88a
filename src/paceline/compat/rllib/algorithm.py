"""What `build` returns: a `Trainer` that is asked for one iteration at a time."""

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
from paceline.compat.rllib import checkpoints, ranges, registry, results, translation
from paceline.compat.rllib.checkpoints import Checkpoint
from paceline.compat.rllib.config import AlgorithmConfig, ResultConfig
from paceline.compat.rllib.results import Totals
from paceline.compat.rllib.session import session
from paceline.errors import InputError
from paceline.runs.folder import StrPath
from paceline.tools.evaluate import EvaluationSetup
from paceline.training.reports import Report
from paceline.training.trainer import Trainer

_ENDLESS = 2**60


class _Episodes:
    """A callback that sorts episodes by report, since training runs one report ahead."""

    def __init__(self) -> None:
        self._open: list[Episode] = []
        self.by_report = collections.deque[list[Episode]]()

    def on_episode(self, episode: Episode) -> None:
        self._open.append(episode)

    def on_report(self, report: Report) -> None:
        self.by_report.append(self._open)
        self._open = []


class Algorithm:
    _kind: ClassVar[str | None] = None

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
            config = AlgorithmConfig.named(self._kind).from_dict(config or {})
        if logger_creator is not None:
            session.idle("logger_creator", "train() returns each result")
        config = config.copy().environment(env).freeze()
        for place, _ in ranges.find(config.to_dict()):
            raise InputError(
                f"{ranges.name(place)} is a search range, and build makes a single run. Search it "
                f'with: tune.Tuner("{config.name}", param_space=config, run_config=air.RunConfig('
                'stop={"training_iteration": 10})).fit()'
            )
        self.config, self.logdir = config, logdir
        self._options = translation.checked(config.to_dict())
        self._totals = Totals()
        self._reports: Iterator[Report] | None = None
        self._agent: Agent | None = None
        self._recent = collections.deque[Episode](
            maxlen=self._options["metrics_num_episodes_for_smoothing"]
        )
        self._start(None, self._totals)
        session.algorithms.add(self)

    @property
    def iteration(self) -> int:
        return self._totals.iterations

    training_iteration = iteration

    def train(self) -> dict[str, Any]:
        if self._reports is None:
            raise InputError("This algorithm has been stopped. Build another, and restore it.")
        before, began, new = self._totals, time.monotonic(), 0
        seconds = self._options["min_time_s_per_iteration"] or 0
        while True:
            try:
                report = next(self._reports)
            except BaseException:
                self._reports = None
                raise
            self._recent += (ended := self._episodes.by_report.popleft())
            new += len(ended)
            if report.steps >= self._plan.first_steps and time.monotonic() - began >= seconds:
                break
        self._agent, base = None, self._base
        counts = base.steps + report.steps, base.updates + report.updates, before.episodes + new
        self._totals = Totals(
            before.iterations + 1, *counts, before.seconds + time.monotonic() - began
        )
        returns, lengths = [x.total_reward for x in self._recent], [x.length for x in self._recent]
        figures = results.episode_figures(returns, lengths, new)
        result = results.training_result(
            before, self._totals, self._plan.training, figures, report.metrics
        )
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
        """With `state` or `full_fetch`, (action, state, {}). A state of zeros begins an episode."""
        if policy_id != results.POLICY:
            raise InputError(f"There is no policy {policy_id!r}. The only one is {results.POLICY}.")
        if unsquash_action is False:
            raise InputError(
                "unsquash_action=False is not supported: actions are in the env's units."
            )
        if clip_action is False:
            session.idle("clip_action=False", "an action is always inside its space")
        agent, explores = self.agent, self._options["explore"] if explore is None else explore
        if agent.memory and state is None:
            raise InputError(
                "This policy has memory. Pass state=algo.get_initial_state() at first."
            )
        memory = np.asarray(state[0], np.float32) if agent.memory else None
        action, memory = agent.step(
            observation, memory, (info or {}).get("action_mask"), not explores
        )
        return (action, [memory] if agent.memory else [], {}) if state or full_fetch else action

    def get_initial_state(self) -> list[Any]:
        return [np.zeros(self.agent.memory, np.float32)] if self.agent.memory else []

    @property
    def agent(self) -> Agent:
        """Paceline's own, as of the latest iteration."""
        if self._agent is None:
            (self._agent,) = self._trainer.snapshot().values()
        return self._agent

    def save(self, checkpoint_dir: StrPath | None = None) -> Checkpoint:
        """Into a folder of this iteration's own, so that an earlier iteration's stays."""
        parent = checkpoint_dir or Path("runs", f"{self.config.name}-{secrets.token_hex(4)}")
        return self.save_to_path(Path(parent, checkpoints.name_at(self.iteration)))

    def save_to_path(self, path: StrPath | None = None) -> Checkpoint:
        if path is None:
            return self.save()
        return checkpoints.write(path, self.agent, self.config, self._totals)

    def restore(self, checkpoint_path: StrPath) -> None:
        """As in RLlib, the replay begins empty."""
        stored, running = checkpoints.read(checkpoint_path), self._trainer
        try:
            self._start(stored.weights, stored.totals)
        except InputError as error:
            raise InputError(str(error).replace("--initialize-from", "The checkpoint")) from None
        running.close()
        self._recent.clear()

    restore_from_path = restore

    @classmethod
    def from_checkpoint(cls, checkpoint: StrPath) -> "Algorithm":
        """It imports the env that is named there. One from `register_env` is registered again."""
        stored = checkpoints.read(checkpoint)
        algorithm = stored.config().build()
        algorithm.restore(stored.weights.parent)
        return algorithm

    def stop(self) -> None:
        """End the workers. An algorithm that is simply dropped does this too."""
        self._reports = None
        self._trainer.close()

    def __getattr__(self, name: str) -> Any:
        hint = "Act with compute_single_action, or use algo.agent. " * name.startswith("get_")
        raise AttributeError(f"An Algorithm has no {name} here. {hint}See docs/rllib.md.")

    def _start(self, weights: Path | None, totals: Totals) -> None:
        """Nothing changes if it fails."""
        plan = translation.translate(self.config.name, self._options, totals.steps)
        env, kwargs = registry.env_for(self._options, plan.workers, plan.envs_each)
        settings: dict[str, Any] = plan.settings | {
            "env_kwargs": kwargs,
            "initialize_from": weights,
        }
        if session.address and not settings.get("offline") and settings["workers"]:
            settings["cluster"] = session.address
        settings |= {
            "steps": _ENDLESS,
            "callbacks": (episodes := _Episodes()),
            "save_replay": False,
        }
        out = None if weights else self.logdir
        with translation.in_their_words(self.config.name):
            self._trainer = Trainer(env, out=out, force=bool(out), progress=False, **settings)
        self._plan, self._episodes, self._base, self._totals = plan, episodes, totals, totals
        self._reports, self._agent = iter(self._trainer), None

    def _evaluate(self) -> dict[str, Any]:
        own = self._options["evaluation_config"]
        env_config = self._options["env_config"] | (own.get("env_config") or {})
        options = self._options | own | {"env_config": env_config}
        count, in_steps = (
            options["evaluation_duration"],
            options["evaluation_duration_unit"] == "timesteps",
        )
        length = {"episodes": 1, "least_steps": count} if in_steps else {"episodes": count}
        request = EvaluationRequest(
            **length,
            seed=self._totals.steps % 2**30,
            max_steps=options["horizon"],
            sample=options["explore"],
            cap_setting="evaluation_config's horizon",
        )
        env, kwargs = registry.env_for(options, self._plan.workers, self._plan.envs_each)
        workers, timeout = (self._plan.settings.get(key) for key in ("workers", "step_timeout"))
        played = EvaluationSetup(self.agent, env, "last", None, kwargs).play(
            request, None, workers, timeout
        )
        return results.evaluation_result(
            results.episode_figures(played.returns, played.lengths, len(played.returns))
        )


def _class_for(kind: str) -> type[Algorithm]:
    return type(kind, (Algorithm,), {"_kind": kind, "__module__": __name__})


PPO, A2C, A3C, DQN = map(_class_for, ("PPO", "A2C", "A3C", "DQN"))
SimpleQ, SAC, DreamerV3 = map(_class_for, ("SimpleQ", "SAC", "DreamerV3"))
