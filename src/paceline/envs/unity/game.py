"""A Unity game as an `Env`. Its agents come, go and decide as they like, and it never ends."""

import collections
import heapq
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paceline.core.rows import Status
from paceline.core.specs import Spec
from paceline.envs.interface import Start, StepWriter
from paceline.envs.policy_mapping import MappingRules
from paceline.envs.unity import messages, side_channels
from paceline.envs.unity.behaviours import Behaviour
from paceline.envs.unity.communicator import Replayed, Session
from paceline.envs.unity.settings import UnityEnv
from paceline.errors import InputError
from paceline.settings.samplers import Sampler

_FEWEST_SEATS, _SMALLEST_GROUP = 256, 4
_SEARCH_EXCHANGES, _SEARCH_SECONDS = 2000, 10.0


class _Player(NamedTuple):
    seat: int
    obs: Any


class Game:
    episode_limit: int | None = None

    def __init__(self, settings: UnityEnv, mapping_rules: MappingRules, start: Start) -> None:
        self._rules, self._seed = mapping_rules, start.seed
        self._brains: dict[str, Any] = {}  # These three go by the game's key, "Name?team=0".
        self._behaviours: dict[str, Behaviour] = {}
        self._policies: dict[str, str] = {}
        self._samplers: Mapping[str, Sampler] = {}
        self._opening: Any = None  # The answer to the first reset, until `reset` has read it.
        self._unsent, self._told = b"", set[object]()
        self.receive(start.letter or {})
        self._session = Session(settings, start)
        try:
            self._describe(self._search())
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None, out: StepWriter) -> None:
        """The game was seeded when it started, and cannot be again."""
        self._players: dict[tuple[str, int], _Player] = {}
        self._free = {name: list(range(spec.max_agents)) for name, spec in self.specs.items()}
        output, self._opening = self._opening or self._restart(), None
        self._read(output, out)

    def step(self, actions: Mapping[str, Sequence[Any]], out: StepWriter) -> bool:
        chosen = {name: iter(own) for name, own in actions.items()}
        try:
            output = self._answer(self._latest, chosen)
        except Replayed:
            for (key, _), (seat, obs) in self._players.items():
                out.add(self._policy(key), seat, Status.LOST, 0.0, obs)
            return True
        self._read(output, out)
        return False

    def receive(self, letter: Mapping[str, Sampler]) -> None:
        changed = {name: x for name, x in letter.items() if x != self._samplers.get(name)}
        self._unsent += side_channels.parameter_frames(changed, self._seed)
        self._samplers = letter

    def close(self) -> None:
        self._session.close()

    def _search(self) -> Any:
        """Play idly until every policy and team that the user named has shown up, or time is up."""
        self._opening = output = self._restart()
        began = time.monotonic()
        for exchanges in range(2**62):
            found = {self._policy(key) for key in self._behaviours}
            teams = {behaviour.team for behaviour in self._behaviours.values()}
            is_all = found >= self._rules.policies.keys() and len(teams) > self._rules.needs_teams
            is_late = exchanges >= _SEARCH_EXCHANGES or time.monotonic() - began > _SEARCH_SECONDS
            if found and (is_all or is_late):
                break
            self._opening, output = None, self._answer(output, {})
        return output

    def _describe(self, output: Any) -> None:
        agents = [(x.key, info) for x in output.step.infos for info in x.value.agents]
        groups = collections.Counter(info.group_id for _, info in agents if info.group_id)
        group = max([_SMALLEST_GROUP, *groups.values()])
        seats = self._rules.max_agents or max(_FEWEST_SEATS, 2 << len(agents).bit_length())
        self.specs, self.teams = dict[str, Spec](), dict[str, tuple[int, ...]]()
        for key, behaviour in sorted(self._behaviours.items()):
            spec = Spec(behaviour.observations, behaviour.actions, seats, 1, group, open_ended=True)
            if self.specs.setdefault(name := self._policy(key), spec) != spec:
                raise InputError(f"{key} differs from the rest of {name}. Give it its own name.")
            self.teams[name] = tuple(sorted({*self.teams.get(name, ()), behaviour.team}))

    def _restart(self) -> Any:
        self._unsent = side_channels.parameter_frames(self._samplers, self._seed)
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
        output = self._session.exchange(command, message, side_channel)
        self._brains |= {brain.name: brain for brain in output.about.brains}
        for entry in _entries(output):
            if entry.key not in self._behaviours:
                if entry.key not in self._brains:
                    raise InputError(f"The game sent agents of {entry.key}, but not their actions.")
                parts = self._brains[entry.key], entry.value.agents[0]
                self._behaviours[entry.key] = Behaviour(*parts, self._session.package_version)
        return output

    def _read(self, output: Any, out: StepWriter) -> None:
        self._latest = output
        for entry in _entries(output):
            if self._policy(entry.key) not in self.specs:
                name = self._behaviours[entry.key].name
                self._tell(
                    name, f"{name} appeared late, so it stands idle. Name it in a new run's file."
                )
                continue
            # Endings first, since one message can end an agent and begin it again.
            for info in sorted(entry.value.agents, key=lambda info: not info.done):
                self._add(entry.key, info, out)
        for channel, payload in side_channels.frames(output.step.side_channel):
            if channel == side_channels.STATISTICS:
                out.record(side_channels.statistic(payload))
            else:
                self._tell(channel, f"Nothing reads the game's side channel {channel}.")

    def _add(self, key: str, info: Any, out: StepWriter) -> None:
        behaviour, name = self._behaviours[key], self._policy(key)
        player = self._players.pop((key, info.id), None)
        if player is None and info.done:
            return  # It never asked for a decision.
        if player is None and not self._free[name]:
            raise InputError(
                f"{name} has over {self.specs[name].max_agents} agents. Raise max_agents."
            )
        seat = player.seat if player else heapq.heappop(self._free[name])
        obs, status, rewards = behaviour.observation(info), Status.FIRST, (0.0, 0.0)
        if player is not None:
            status = Status.after(info.done and not info.max_step_reached, info.done)
            rewards = info.reward + info.group_reward, info.group_reward
        side = info.group_id, behaviour.team
        out.add(name, seat, status, rewards[0], obs, behaviour.mask(info), *side, rewards[1])
        if info.done:
            heapq.heappush(self._free[name], seat)
        else:
            self._players[key, info.id] = _Player(seat, obs)

    def _policy(self, key: str) -> str:
        if key not in self._policies:
            name = self._behaviours[key].name
            self._policies[key] = self._rules.policy_of(name) or name
        return self._policies[key]

    def _tell(self, subject: object, text: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            print(f"Warning: {text}", flush=True)


def _entries(output: Any) -> list[Any]:
    """In a fixed order, which a map's entries lack."""
    return sorted((x for x in output.step.infos if x.value.agents), key=lambda entry: entry.key)
