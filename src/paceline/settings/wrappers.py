"""The `wrappers` setting. Each is stored as one line of text: `TimeLimit(max_episode_steps=50)`.

A bare name is Gymnasium's or Paceline's. Others are module:Name, module.Name or file.py:Name.
"""

import ast
import contextlib
import functools
import inspect
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paceline.errors import InputError, suggestion
from paceline.settings import names

_CALL = re.compile(r"(?P<name>.*?\w)\s*(?P<arguments>\(.*\))?", re.DOTALL)
_FORMS = "should be a list of names, each perhaps with arguments, such as [TimeLimit(50)]"
_OWN = {"Atari": "paceline.envs.wrappers.atari:standard_preprocessing"}
_SETTINGS_FOR = {"NormalizeObservation": "normalize", "NormalizeReward": "normalize_rewards"}
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Wrapper:
    name: str
    given: Any = field(default=None, repr=False, compare=False)
    """A function from an env to the wrapped env, if it was given as an object."""

    @classmethod
    def of(cls, value: Any) -> "Wrapper":
        """From text, {name: kwargs}, (wrapper, kwargs), or any callable."""
        if isinstance(value, Wrapper):
            return value
        if isinstance(value, str):
            return cls(value) if value.startswith(names.UNSTORED) else _with(*_parse(value))
        if isinstance(value, Mapping) and len(value) == 1:
            (value,) = value.items()
        if isinstance(value, tuple | list) and len(value) == 2:
            if isinstance(value[1], Mapping | None):
                return _with(value[0], (), dict(value[1] or {}))
        elif isinstance(value, functools.partial) and not value.args:
            return _with(value.func, (), value.keywords)
        elif callable(value):
            return _with(value, (), {})
        raise ValueError(_FORMS)

    @property
    def is_built_in(self) -> bool:
        return self.name.partition("(")[0].isidentifier()

    @property
    def kind(self) -> str:
        """Its name, without any module or arguments."""
        return re.split("[.:]", self.name.partition("(")[0])[-1]

    def __call__(self, env: Any) -> Any:
        if self.given is None and self.name.startswith(names.UNSTORED):
            raise InputError(
                f"The wrapper {self.name} was a Python object, which could not be stored. Give the "
                f"wrappers again: as objects in Python, or as {names.FORMS}."
            )
        try:
            wrapped = (self.given or functools.partial(_call, *_parse(self.name)))(env)
        except Exception as error:
            if isinstance(error, InputError) or not self.is_built_in:
                raise
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise InputError(
                f"The wrapper {self.name} does not suit this env ({cause}). Check its arguments, "
                f"and the spaces of what it wraps: {env}"
            ) from None
        if wrapped is None:
            raise InputError(f"The wrapper {self.name} returned None. Return the wrapped env.")
        if self.kind == "TimeLimit" and _episode_limit(wrapped) > (own := _episode_limit(env)):
            raise InputError(
                f"{self.name} would have no effect, since the env's own limit is {own}. Change "
                "that with the env's argument max_episode_steps."
            )
        return wrapped


def wrap(env: Any, wrappers: Sequence[Wrapper]) -> Any:
    if not wrappers:
        return env
    had = _layers(env)
    for wrapper in wrappers:
        env = wrapper(env)
    added = _layers(env)[: -len(had) or None]
    if added == had[: len(added)] and {layer.__name__ for layer in added} - {"TimeLimit"}:
        warnings.warn(
            f"The env already had the wrappers {', '.join(x.name for x in wrappers)}, so it now "
            "has them twice. Give the env without them, or give wrappers=[].",
            stacklevel=1,
        )
    return env


def unsaved_statistics(wrappers: Iterable[Wrapper]) -> Iterator[str]:
    """A warning for each wrapper that keeps running statistics."""
    for wrapper in wrappers:
        if wrapper.is_built_in and (setting := _SETTINGS_FOR.get(wrapper.kind)):
            yield (
                f"The statistics of the wrapper {wrapper.kind} are not saved, so they start anew "
                f"in evaluation and on resuming. The setting {setting} does its work, and is saved."
            )


def env_attribute(env: Any, name: str) -> Any:
    """From the outermost wrapper that has it, or else the env inside. None if there is none."""
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return getattr(env, name, getattr(getattr(env, "unwrapped", None), name, None))


def read_wrappers(value: Any) -> tuple[Wrapper, ...]:
    if isinstance(value, Mapping):
        value = [{name: kwargs} for name, kwargs in value.items()]
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)
    if is_pair or not isinstance(value, list | tuple):
        value = [] if value is None else [value]
    return tuple(map(Wrapper.of, _rejoined(value)))


def _layers(env: Any) -> list[type]:
    """The classes of its Gymnasium wrappers, from the outermost in."""
    import gymnasium

    return [type(env), *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else []


def _episode_limit(env: Any) -> float:
    return getattr(getattr(env, "spec", None), "max_episode_steps", None) or math.inf


def _rejoined(entries: Iterable[Any]) -> list[Any]:
    """YAML splits `[Resize(shape=(8, 8))]` at every comma."""
    whole: list[Any] = []
    for entry in entries:
        if whole and isinstance(last := whole[-1], str) and last.count("(") > last.count(")"):
            whole[-1] = f"{last}, {entry}"
        else:
            whole.append(entry)
    return whole


def _with(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Wrapper:
    if not (isinstance(target, str) or callable(target)):
        raise ValueError(_FORMS)
    name = re.sub(r"^gym(nasium)?\.wrappers(\.\w+)*[.:]", "", names.name_of(target))
    written = ", ".join([*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())])
    text = f"{name}({written})" if written else name
    try:
        is_storable = _parse(text) == (name, args, kwargs)
    except ValueError:
        is_storable = False
    if is_storable and isinstance(target, str):
        return Wrapper(text)
    stored = text if is_storable else f"{names.UNSTORED}{name.rpartition(':')[2].strip(' >')}>"
    return Wrapper(stored, functools.partial(_call, target, args, kwargs))


def _parse(text: str) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """The name and the arguments. They may only be literals, so nothing is run."""

    def value(node: Any) -> Any:
        is_word = isinstance(node, ast.Name) and node.id in _WORDS
        return _WORDS[node.id] if is_word else ast.literal_eval(node)

    if not (match := _CALL.fullmatch(text.strip())) or text.count("(") != text.count(")"):
        raise ValueError(_FORMS)
    try:
        call: Any = ast.parse(f"f{match['arguments'] or '()'}", mode="eval").body
        kwargs = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
        return match["name"], tuple(map(value, call.args)), kwargs
    except (SyntaxError, ValueError, TypeError):
        raise ValueError("should have only numbers, quoted text and lists as arguments") from None


def _call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    make = _find(target, env) if isinstance(target, str) else target
    if getattr(make, "__module__", "").startswith("gymnasium."):
        # They insist on tuples for shapes, which YAML writes as lists.
        kwargs = {key: tuple(x) if key == "shape" else x for key, x in kwargs.items()}
    try:
        inspect.signature(make).bind(env, *args, **kwargs)
    except TypeError as error:
        name = target if isinstance(target, str) else getattr(make, "__name__", target)
        known = ", ".join([*inspect.signature(make).parameters][1:]) or "no arguments"
        fix = f"It takes {known}. Write any after it, as in {name}(key=value)."
        raise InputError(f"Cannot call the wrapper {name}: {error}. {fix}") from None
    return make(env, *args, **kwargs)


def _find(name: str, env: Any) -> Any:
    if not (name := _OWN.get(name, name)).isidentifier():
        return names.locate(name if ":" in name else ":".join(name.rsplit(".", 1)))
    import gymnasium

    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    module = gymnasium.wrappers.vector if is_vector else gymnasium.wrappers
    if name not in (known := [x for x in module.__all__ if x[0].isupper()]):
        is_stack = name.removeprefix("Vec") == "FrameStack"
        hint = "Use the setting frame_stack." if is_stack else suggestion(name, [*known, *_OWN])
        raise InputError(
            f"{module.__name__} has no wrapper {name!r}. {hint} Name any other wrapper as "
            f"{names.FORMS}."
        )
    return getattr(module, name)
