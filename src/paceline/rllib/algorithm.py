"""What `build` returns: a `Trainer` that is asked for one iteration at a time."""

import collections
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from paceline.data.agent import Agent
from paceline.data.archive import write_atomically
from paceline.errors import InputError
from paceline.rllib import ranges, registry, results, translation
from paceline.rllib.config import AlgorithmConfig
from paceline.rllib.results import Totals
from paceline.rllib.session import session
from paceline.runs.folder import FORMAT_VERSION, StrPath, check_version
from paceline.settings import names
from paceline.training.control import Report
from paceline.training.episodes import Episode
from paceline.training.evaluate import Request, Stage
from paceline.training.trainer import Trainer

_AGENT, _STATE = "agent.safetensors", "algorithm.json"
_ENDLESS = 2**60


class Checkpoint(str):
    """A folder's path. It also has the attributes of what RLlib's current `save` returns."""

    __slots__ = ()

    @property
    def checkpoint(self) -> Self:
        return self

    @property
    def path(self) -> str:
        return str(self)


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
            before, self._totals, self._plan.rows_per_update, figures, report.metrics
        )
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
        name = f"{self.config.name}-{secrets.token_hex(4)}/checkpoint_{self.iteration:06}"
        folder = Path(checkpoint_dir or Path("runs", name)).expanduser().absolute()
        self.agent.save(folder / _AGENT)
        state = {"version": FORMAT_VERSION, "algorithm": self.config.name}
        state |= {"totals": self._totals._asdict(), "config": self.config.to_dict()}
        write_atomically(folder / _STATE, json.dumps(state, default=_describe, indent=1).encode())
        return Checkpoint(folder)

    save_to_path = save

    def restore(self, checkpoint_path: StrPath) -> None:
        """As in RLlib, the replay begins empty."""
        totals, running = Totals(**_read_state(checkpoint_path)["totals"]), self._trainer
        try:
            self._start(Path(checkpoint_path, _AGENT), totals)
        except InputError as error:
            raise InputError(str(error).replace("--initialize-from", "The checkpoint")) from None
        running.close()
        self._recent.clear()

    restore_from_path = restore

    @classmethod
    def from_checkpoint(cls, checkpoint: StrPath) -> "Algorithm":
        """An env from `register_env` must have been registered again."""
        state = _read_state(checkpoint)
        if names.UNSTORED in json.dumps(state["config"]):
            raise InputError(
                f"{checkpoint} could not store its env's class or arguments. Build the config "
                "again, and call restore."
            )
        algorithm = AlgorithmConfig.named(state["algorithm"]).from_dict(state["config"]).build()
        algorithm.restore(checkpoint)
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
        own = self._options["evaluation_config"] or {}
        options = (
            self._options
            | own
            | {"env_config": self._options["env_config"] | own.get("env_config", {})}
        )
        count, in_steps = (
            options["evaluation_duration"],
            options["evaluation_duration_unit"] == "timesteps",
        )
        length = {"episodes": 1, "least_steps": count} if in_steps else {"episodes": count}
        request = Request(
            **length, seed=self._totals.steps % 2**30, max_steps=None, sample=options["explore"]
        )
        env, kwargs = registry.env_for(options, self._plan.workers, self._plan.envs_each)
        workers, timeout = (self._plan.settings.get(key) for key in ("workers", "step_timeout"))
        played = Stage(self.agent, env, "last", None, kwargs).play(request, None, workers, timeout)
        return results.evaluation_result(
            results.episode_figures(played.returns, played.lengths, len(played.returns))
        )


def _class_for(kind: str) -> type[Algorithm]:
    return type(kind, (Algorithm,), {"_kind": kind, "__module__": __name__})


PPO, A2C, A3C, DQN = map(_class_for, ("PPO", "A2C", "A3C", "DQN"))
SimpleQ, SAC, DreamerV3 = map(_class_for, ("SimpleQ", "SAC", "DreamerV3"))


def _describe(value: Any) -> Any:
    if isinstance(value, np.generic | os.PathLike):
        return value.item() if isinstance(value, np.generic) else os.fspath(value)
    name = names.name_of(value)
    return name if name.startswith(names.UNSTORED) else name.replace(":", ".")


def _read_state(folder: StrPath) -> dict[str, Any]:
    try:
        state = dict(json.loads((path := Path(folder, _STATE).expanduser()).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(
            f"{folder} is not a checkpoint from this save(). RLlib's own are pickles, which "
            "are not read."
        ) from None
    check_version(state.get("version"), path)
    return state
