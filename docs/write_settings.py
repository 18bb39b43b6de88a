"""Writes the tables of settings.md from the classes, where each field's docstring is its meaning.

python docs/write_settings.py
"""

import ast
import inspect
import itertools
from pathlib import Path

import paceline as pl
from paceline import algos
from paceline.config.run_settings import CHANGEABLE_ON_RESUME, RunSettings
from paceline.training.scheduling.self_play import SelfPlay

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- write_settings.py writes the rest of this page. -->"
ALGORITHMS = [algos.find(name) for name in algos.CLASS_NAMES]


def meaning(key: str, kinds: list[type]) -> str:
    for kind in (base for own in kinds for base in reversed(own.__mro__)):
        if kind.__module__.startswith("paceline."):
            statements = ast.parse(inspect.getsource(kind)).body[0].body
            for field, text in itertools.pairwise(statements):
                is_field = isinstance(field, ast.AnnAssign) and field.target.id == key
                if is_field and isinstance(text, ast.Expr):
                    return " ".join(text.value.value.split())
    raise LookupError(f"{kinds[0].__name__}.{key} needs a docstring.")


def shown(value: object) -> str:
    if isinstance(value, pl.Schedule):
        span = f" over {value.fraction:.0%} of the run" if value.fraction else ""
        return f"{value.start:g} to {value.end:g}{span}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    return "" if not value else str(list(value)) if isinstance(value, tuple) else f"`{value}`"


def default(key: str, kinds: list[type]) -> str:
    """The most common default, followed by the algorithms whose default differs."""
    names: dict[str, list[str]] = {}
    for kind in kinds:
        value = kind.model_fields[key].get_default(call_default_factory=True, validated_data={})
        names.setdefault(shown(value), []).append(kind.__name__)
    usual, *others = sorted(names, key=lambda text: -len(names[text]))
    return "; ".join([usual, *(f"{', '.join(names[text])}: {text}" for text in others)])


def table(title: str, keys: list[str], kinds: list[type], marked: dict[str, str]) -> str:
    rows = [
        f"| `{key}`{marked.get(key, '')} | {default(key, kinds)} | {meaning(key, kinds)} |"
        for key in keys
    ]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])


def page() -> str:
    resumable = dict.fromkeys(CHANGEABLE_ON_RESUME, " (resume)")
    tables = [table("A run", list(RunSettings.model_fields), [RunSettings], resumable)]
    by_owners: dict[tuple[type, ...], list[str]] = {}
    for key in dict.fromkeys(key for kind in ALGORITHMS for key in kind.model_fields):
        owners = tuple(kind for kind in ALGORITHMS if key in kind.model_fields)
        by_owners.setdefault(owners, []).append(key)
    for kinds, keys in sorted(by_owners.items(), key=lambda item: -len(item[0])):
        others = [kind.__name__ for kind in ALGORITHMS if kind not in kinds]
        title = f"Every algorithm{' but ' * bool(others)}{' and '.join(others)}"
        title = title if len(others) <= 2 else ", ".join(kind.__name__ for kind in kinds)
        live = dict.fromkeys(kinds[0].live_keys(), " (live)")
        tables.append(table(title, keys, list(kinds), live))
    others = {"Self-play": SelfPlay, "A Unity game": pl.UnityEnv, "A Godot game": pl.GodotEnv}
    for title, kind in others.items():
        tables.append(table(title, list(kind.model_fields), [kind], {}))
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *tables]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
