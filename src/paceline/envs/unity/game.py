"""A Unity game as a `Simulator`. Its agents join, leave and act at any time, and it never ends."""

import collections
import itertools
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import Simulator, StartInfo, StepWriter, split_actions
from paceline.envs.policy_mapping import MappingRules, SlotAllocator
from paceline.envs.unity import messages, side_channels
from paceline.envs.unity.behaviours import Behaviour
from paceline.envs.unity.communicator import Communicator, EditorRestarted
from paceline.envs.unity.sensors import mislabels_images
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError
from paceline.settings.samplers import Sampler

_FEWEST_SLOTS, _SMALLEST_GROUP = 256, 4
_SEARCH_EXCHANGES, _SEARCH_SECONDS = 2000, 10.0


class Game(Simulator):
    resets_itself = True
    can_reseed = False  # It is seeded only as it starts.

    def __init__(self, settings: UnityEnv, mapping_rules: MappingRules, start: StartInfo) -> None:
        self._rules, self._seed = mapping_rules, start.seed
        self._brains: dict[str, Any] = {}  # These three go by the game's key, "Name?team=0".
        self._behaviours: dict[str, Behaviour] = {}
        self._policies: dict[str, str] = {}
        self._first_output: Any = None  # Of the first reset, until `reset` has read it.
        self._unsent, self._warned = b"", set[object]()
        self.receive_from_trainer(start.message or {})
        self._communicator = Communicator(settings, start)
        try:
            self._package = self._communicator.package_version
            if mislabels_images(self._package) and not settings.reorder_images:
                self._package = "any other"
            with start.waiting():
                output = self._search()
            self._describe(output)
            if start.envs.start == 0:
                self._warn_of_limits()
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None, out: StepWriter) -> None:
        self._live: dict[tuple[str, int], tuple[int, Any]] = {}  # Slot and last observation.
        self._slots = SlotAllocator(self.specs)
        output, self._first_output = self._first_output or self._restart(), None
        self._read(output, out)

    def step(self, actions: Mapping[str, Any], out: StepWriter) -> bool:
        chosen = {k: iter(split_actions(self.specs[k].actions, x)) for k, x in actions.items()}
        try:
            output = self._answer(self._latest, chosen)
        except EditorRestarted:
            for (key, _), (slot, obs) in self._live.items():
                out.add(self._policy(key), slot, Status.LOST, 0.0, obs)
            return True
        self._read(output, out)
        return False

    def receive_from_trainer(self, message: Mapping[str, Sampler]) -> None:
        changed = {name: x for name, x in message.items() if x != self._param_samplers.get(name)}
        self._unsent += side_channels.parameter_frames(changed, self._seed)
        self._param_samplers = message

    def close(self) -> None:
        self._communicator.close()

    def _search(self) -> Any:
        """Send idle actions until every policy and team that the user named has appeared."""
        self._first_output = output = self._restart()
        began = time.monotonic()
        for exchanges in itertools.count():
            found = {self._policy(key) for key in self._behaviours}
            teams = {behaviour.team for behaviour in self._behaviours.values()}
            is_all = found >= self._rules.policies.keys() and len(teams) > self._rules.needs_teams
            is_late = exchanges >= _SEARCH_EXCHANGES or time.monotonic() - began > _SEARCH_SECONDS
            if found and (is_all or is_late):
                break
            self._first_output, output = None, self._answer(output, {})
        return output

    def _describe(self, output: Any) -> None:
        agents = [(x.key, info) for x in output.step.infos for info in x.value.agents]
        groups = collections.Counter(info.group_id for _, info in agents if info.group_id)
        group = max([_SMALLEST_GROUP, *groups.values()])
        slots = self._rules.max_agents or max(_FEWEST_SLOTS, 2 << len(agents).bit_length())
        self.specs, teams = {}, dict[str, tuple[int, ...]]()
        for key, behaviour in sorted(self._behaviours.items()):
            spaces = behaviour.observations, behaviour.actions
            spec = Spec(*spaces, slots, 1, group, has_sparse_slots=True, export_form="unity")
            spec = replace(spec, engine_package=self._package)
            if self.specs.setdefault(name := self._policy(key), spec) != spec:
                raise InputError(f"{key} differs from the rest of {name}. Give it its own name.")
            teams[name] = tuple(sorted({*teams.get(name, ()), behaviour.team}))
        self.teams = teams

    def _warn_of_limits(self) -> None:
        for behaviour in self._behaviours.values():
            for goal in behaviour.goals:
                text = f"The goal sensor {goal} is read like any other, with no hypernetwork."
                self._warn_once(goal, text)
        if (package := self._package).startswith(("1.", "2.")):
            self._warn_once(
                package,
                f"ML-Agents' package {package} runs models with Barracuda, which can misread "
                "Paceline's. Training works, but use package 3.0 or later to run the model.",
            )

    def _restart(self) -> Any:
        self._unsent = side_channels.parameter_frames(self._param_samplers, self._seed)
        return self._exchange(messages.RESET, messages.new_message())

    def _answer(self, output: Any, chosen: Mapping[str, Any]) -> Any:
        """Actions carry no id: one goes to each agent that is not done, in the game's order."""
        message = messages.new_message()
        for entry in _entries(output):
            behaviour, own = self._behaviours[entry.key], chosen.get(self._policy(entry.key))
            into = message.input.step.actions.add(key=entry.key).value.agents
            for info in entry.value.agents:
                if info.done:
                    continue
                if own is None:
                    behaviour.write_idle(info, into)
                else:
                    behaviour.write(next(own), into)
        return self._exchange(messages.STEP, message)

    def _exchange(self, command: int, message: Any) -> Any:
        side_channel, self._unsent = self._unsent, b""
        output = self._communicator.exchange(command, message, side_channel)
        self._brains |= {brain.name: brain for brain in output.about.brains}
        for entry in _entries(output):
            if entry.key not in self._behaviours:
                if entry.key not in self._brains:
                    raise InputError(f"The game sent agents of {entry.key}, but not their actions.")
                parts = self._brains[entry.key], entry.value.agents[0]
                self._behaviours[entry.key] = Behaviour(*parts, self._package)
        return output

    def _read(self, output: Any, out: StepWriter) -> None:
        self._latest = output
        for entry in _entries(output):
            if self._policy(entry.key) not in self.specs:
                name = self._behaviours[entry.key].name
                text = f"{name} appeared late, so it stands idle. Name it in a new run's file."
                self._warn_once(name, text)
                continue
            # Endings first, since one message can end an agent and begin it again.
            for info in sorted(entry.value.agents, key=lambda info: not info.done):
                self._add(entry.key, info, out)
        for channel, payload in side_channels.frames(output.step.side_channel):
            if channel == side_channels.STATISTICS:
                out.record(side_channels.statistic(payload))
            else:
                self._warn_once(channel, f"Nothing reads the game's side channel {channel}.")

    def _add(self, key: str, info: Any, out: StepWriter) -> None:
        behaviour, name = self._behaviours[key], self._policy(key)
        live = self._live.pop((key, info.id), None)
        if live is None and info.done:
            return  # It never asked for a decision.
        slot = live[0] if live else self._slots.acquire(name)
        status, reward, shared = int(Status.FIRST), 0.0, 0.0
        if live is not None:
            status = Status.after(info.done and not info.max_step_reached, info.done)
            reward, shared = info.reward + info.group_reward, info.group_reward
        obs, mask = behaviour.observation(info), behaviour.mask(info)
        out.add(name, slot, status, reward, obs, mask, info.group_id, behaviour.team, shared)
        if info.done:
            self._slots.release(name, slot)
        else:
            self._live[key, info.id] = slot, obs

    def _policy(self, key: str) -> str:
        if key not in self._policies:
            name = self._behaviours[key].name
            self._policies[key] = self._rules.policy_of(name) or name
        return self._policies[key]

    def _warn_once(self, subject: object, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            print(f"Warning: {text}", flush=True)


def _entries(output: Any) -> list[Any]:
    """In a fixed order, which a map's entries lack."""
    return sorted((x for x in output.step.infos if x.value.agents), key=lambda entry: entry.key)
