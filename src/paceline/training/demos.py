"""What a run does with its `demos`: learn from them alone, begin its replay, or imitate them."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.data.agent import Agent
from paceline.data.algorithm import Algorithm
from paceline.data.buffer import Buffer
from paceline.data.recording import Recording
from paceline.data.specs import Spec
from paceline.episodes import reading
from paceline.errors import InputError
from paceline.settings.base import SettingError
from paceline.training import policies
from paceline.training.recipe import RUN_KEYS, Recipe, split_settings

_ONLY_ONLINE = (
    "warmup_steps",
    "replay_size",
    "epsilon",
    "exploration",
    "noise_steps",
    "envs",
    "save_replay",
)
_NOT_IN_EVERY_CONFIG = {"actions_in_input_normalized"}


# Deciding


def is_offline(asked: Mapping[str, Any], kind: type[Algorithm]) -> bool:
    """For a new run, from its flat settings."""
    keys = "demos", "offline", "prefill", *kind.model_fields
    settings, default = split_settings({k: x for k, x in asked.items() if k in keys}, kind)
    own = [
        policies.split(*x, default) for x in policies.read_entries(asked.get("policies")).items()
    ]
    algorithms = [default, *(x.algorithm for x in own if not x.role.frozen)]
    if settings.offline is not None:
        return settings.offline
    if asked.get("env") is None or any(x.is_offline for x in algorithms):
        return True
    has_demos = settings.demos or any(x.role.demos for x in own)
    return bool(has_demos) and not (settings.prefill or any(x.imitating_keys for x in algorithms))


def checked(recipe: Recipe, asked: Mapping[str, Any]) -> Recipe:
    """With no warm-up if it is offline. Demonstrations that are missing or idle are refused."""
    settings = recipe.settings
    learning = {name: x for name, x in recipe.policies.items() if not x.role.frozen}
    cases = [(x.algorithm, recipe.demos(name)) for name, x in learning.items()]
    for algorithm, paths in cases or [(recipe.algorithm, settings.demos)]:
        _check(algorithm, bool(paths), recipe)
    if settings.actions_in_input_normalized and not (settings.demos or any(x for _, x in cases)):
        key = "actions_in_input_normalized"
        raise SettingError(f"{key} describes demos, and there are none. Leave it out.", key)
    if not settings.offline:
        everyone = recipe.algorithm, *(x.algorithm for x in learning.values())
        if settings.demos and not (settings.prefill or any(x.imitating_keys for x in everyone)):
            raise SettingError("Nothing would use demos. Set offline, prefill, gail or cloning.")
        for name, policy in learning.items():
            if policy.role.demos and not (settings.prefill or policy.algorithm.imitating_keys):
                raise SettingError(f"Nothing would use {name}'s demos. Give it gail or cloning.")
        return recipe
    if not recipe.source.name and settings.eval_every:
        raise SettingError("eval_every needs an env to evaluate in. Name one.", "eval_every")
    own = {name: replace(x, algorithm=_without_warmup(x.algorithm)) for name, x in learning.items()}
    # A stored config names every key that its version had, whether chosen or not.
    is_stored_config = {*RUN_KEYS} - _NOT_IN_EVERY_CONFIG <= {*asked}
    idle = (k for k in _ONLY_ONLINE if asked.get(k))
    return replace(
        recipe,
        algorithm=_without_warmup(recipe.algorithm),
        policies={**recipe.policies, **own},
        warnings=() if is_stored_config else tuple(f"{key} has no effect offline." for key in idle),
    )


def _check(algorithm: Algorithm, has_demos: bool, recipe: Recipe) -> None:
    settings, name = recipe.settings, type(algorithm).__name__
    needs = [name] * algorithm.is_offline + [*algorithm.imitating_keys]
    needs += [key for key in ("offline", "prefill") if getattr(settings, key)]
    if needs and not has_demos:
        raise InputError(f"{needs[0]} needs demonstrations. Give them as --demos PATH.")
    if not settings.offline and (algorithm.is_offline or not recipe.source.name):
        why = f"{name} only learns offline" if algorithm.is_offline else "There is no env"
        raise SettingError(f"{why}, so leave out offline.", "offline")
    for key in getattr(algorithm, "signals", ()) if settings.offline else ():
        raise SettingError(f"{key} rewards the agent's own play, and offline there is none.", key)


def _without_warmup(algorithm: Algorithm) -> Algorithm:
    has_warmup = "warmup_steps" in type(algorithm).model_fields
    return algorithm.model_copy(update={"warmup_steps": 0}) if has_warmup else algorithm


# Supplying


def read(
    recipe: Recipe,
    name: str,
    spec: Spec | None,
    on_file: Callable[[], None] = lambda: None,
    warn: Callable[[str], None] = warnings.warn,
) -> Recording | None:
    paths, are_normalized = recipe.demos(name), recipe.settings.actions_in_input_normalized
    if spec is not None and not recipe.source.name:
        # A resumed run with no env took its bounds from these files, so they are in no doubt.
        are_normalized = bool(are_normalized)
    return reading.read(paths, spec, name, are_normalized, warn, on_file) if paths else None


def supply(recipe: Recipe, agent: Agent, episodes: Recording | None, buffer: Buffer) -> str:
    """Returns a sentence on what was done, if anything was."""
    settings, keys = recipe.settings, agent.algorithm.imitating_keys
    fills_replay = settings.offline or settings.prefill
    if episodes is None:
        _check(agent.algorithm, False, recipe)
        return ""
    if fills_replay and agent.cadence.replay_size is None:
        raise InputError(
            f"{type(agent.algorithm).__name__} has no replay to put demonstrations in. Use bc, dqn "
            "or sac, or have it imitate them: --set cloning=1, or --set gail=1."
        )
    if keys:
        agent.add_demos(episodes)
    if fills_replay and not len(buffer):
        buffer.add_episodes(episodes)
        buffer.open_to(agent)
        if agent.steps:  # It took them in before the resume.
            buffer.skip_new()
    uses = [*keys, *["the replay"] * settings.prefill]
    uses += ["offline learning"] * bool(settings.offline)
    returns = episodes.returns
    facts = (
        f"{episodes.steps:,} steps in {len(returns):,} episodes, mean return {np.mean(returns):.4g}"
    )
    if not recipe.source.name:
        remark = f" With no env, the agent has {episodes.spec}."
    elif settings.offline and not agent.algorithm.is_offline:
        remark = " A new run with --set prefill=true would learn from the env as well."
    else:
        remark = ""
    return f"Read {facts}, for {' and '.join(uses)}.{remark}" if uses else ""
