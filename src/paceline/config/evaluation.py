"""The env that evaluation plays, from `eval_env` and `eval_env_kwargs`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paceline.config import presets
from paceline.config.run_config import RunConfig
from paceline.envs.source import EnvSource
from paceline.errors import InputError
from paceline.settings import names
from paceline.settings.base import SettingError
from paceline.settings.stored import storable


def with_eval_source(config: RunConfig, asked: Mapping[str, Any]) -> RunConfig:
    """`config.settings` has what was stored, and `asked` may have the objects that it names."""
    settings, training = config.settings, config.source
    env = settings.eval_env if asked.get("eval_env") is None else asked["eval_env"]
    kwargs = {**settings.eval_env_kwargs, **(asked.get("eval_env_kwargs") or {})}
    if env is None and not kwargs:
        return config
    if not training.name:
        raise SettingError("This run has no env. Give this one as its env.", "eval_env")
    try:
        if env is None or is_training_env(env, training):
            env = None
            source = replace(training, kwargs={**training.kwargs, **kwargs})
        else:
            preset = presets.find(settings, EnvSource.of(env, {}).name, type(config.algorithm))
            source = EnvSource.of(env, preset.env_kwargs | kwargs).with_wrappers(training.wrappers)
            source, kwargs = (
                replace(source, mapping_rules=training.mapping_rules),
                {**source.kwargs},
            )
        if not settings.offline and source.single_env_refusal:
            raise InputError(source.single_env_refusal)
    except InputError as error:
        raise SettingError(f"eval_env: {error}", "eval_env") from None
    stored = {"eval_env": None if env is None else source.name, "eval_env_kwargs": storable(kwargs)}
    return replace(config, settings=settings.model_copy(update=stored), own_eval_source=source)


def is_training_env(env: Any, training: EnvSource) -> bool:
    """By the whole name: train.py:make and test.py:make differ, and so do two lambdas."""
    name = names.name_of(env, nameless="env")
    return env is training.target or (names.UNSTORED not in name and name == training.name)


def stored_env(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the contents of config.yaml: the evaluation env, as `env` and `env_kwargs`."""
    env, kwargs = config.get("eval_env"), config.get("eval_env_kwargs") or {}
    if env is None:
        return {"env": config.get("env"), "env_kwargs": (config.get("env_kwargs") or {}) | kwargs}
    return {"env": env, "env_kwargs": kwargs}
