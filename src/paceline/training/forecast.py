"""How long a run will take, and what is holding it back."""

from typing import NamedTuple

from paceline.agents.agent import Cadence
from paceline.config.run_config import RunConfig
from paceline.config.run_settings import Pace

SLOW_ROUND = 0.001  # Below this, a round is mostly Paceline's own work.
_WORTHWHILE_GAIN = 1.15


class Costs(NamedTuple):
    """Seconds for each env step, of each activity alone and while it runs beside the other."""

    collecting: float
    learning: float
    collecting_beside: float
    learning_beside: float

    def per_step(self, pace: Pace) -> float:
        """Seconds for each step once warm-up is over."""
        if pace == "serial":
            return self.collecting + self.learning
        # Both run until the quicker is done. The other then finishes alone, at its own speed.
        both = min(self.collecting_beside, self.learning_beside)
        collecting_left = (1 - both / self.collecting_beside) * self.collecting
        learning_left = (1 - both / self.learning_beside) * self.learning
        return both + collecting_left + (0 if pace == "realtime" else learning_left)


def seconds_between(
    start: int, stop: int, cadence: Cadence, in_warmup: float, afterwards: float
) -> float:
    """`in_warmup` and `afterwards` are seconds for each step."""
    warming = max(0, min(stop, cadence.warmup_steps) - start)
    return warming * in_warmup + max(0, stop - start - warming) * afterwards


def learner_advice(config: RunConfig) -> str:
    keys = "updates_per_step", "training_ratio", "epochs", "hidden", "size"
    less = " or ".join(key for key in keys if hasattr(config.algorithm, key)) or "its work"
    other_pace = {
        "serial": ", or let pace=exact overlap it with acting",
        "exact": ", or set pace=realtime to keep the simulator at full speed",
        "realtime": ", or set pace=exact to make every update",
    }
    return f"Lower {less}{other_pace[config.settings.pace]}. More workers will not help."


def precision_advice(chosen: str, gain: float, policy: str) -> str:
    """`gain` is the speed of learning in bfloat16 over that in float32."""
    whose = f"{policy}'s learning" if policy else "learning"
    measured = f"here {whose} is {gain:.2f} times as fast with it"
    if gain >= _WORTHWHILE_GAIN:
        verdict = "helps" if chosen == "bfloat16" else "would help"
        return f"precision=bfloat16 {verdict}: {measured}. It changes the result."
    if chosen == "bfloat16":
        return f"precision=bfloat16 {'hurts' if gain < 1 else 'hardly helps'}: {measured}."
    return f"precision=bfloat16 would {'hurt' if gain < 1 else 'hardly help'}: {measured}."


def env_advice(config: RunConfig, round_seconds: float) -> str:
    if round_seconds < SLOW_ROUND:
        return "Its steps are quick, so raise envs: each round then carries more of them."
    if config.source.capabilities.is_compiled:
        return "Its steps are compiled with the policy, so more workers will not help."
    if config.workers == config.instances < config.envs:
        return "Lower envs_per_instance and raise workers, if the env does not use every core."
    if config.workers < config.envs:
        return f"Raise workers (now {config.workers}, for {config.envs} envs)."
    return "Raise envs and workers together."
