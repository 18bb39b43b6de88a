"""Settings as text: YAML files as editors really save them, and KEY=VALUE pairs."""

import ast
import codecs
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.tokens import ScalarToken

from paceline.errors import InputError, refusing_os_errors
from paceline.settings.yaml_format import YAML_1_1_BOOLEANS, new_yaml

MAX_FILE_BYTES = 256 * 1024
"""A run's own config.yaml has no limit, since it holds whatever the run was given."""
MAX_ALIASED_VALUES = 20_000  # A few lines of aliases can expand to billions.

_RUN_CONFIG = re.compile(rb"version: \d+\r?\n")
_PASSED_TO_THE_ENV = {"env_kwargs", "env_params", "env_config"}
_ODD_SPACES = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = "\u200b\u2060\ufeff\x1a"
_VALUE_START = r"(?<![^\s\[{,])"
_QUOTED = rf"""{_VALUE_START}(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\n]|'')*')"""
_CURLY_QUOTED = rf"""{_VALUE_START}[\u2018\u201c](?P<inside>[^\u2019\u201d'"\n]*)[\u2019\u201d]"""


class Document(NamedTuple):
    """The contents of a settings file, and the "file:line" of each key, such as "a" or "a.b.0"."""

    values: dict[str, Any]
    places: dict[str, str]


def _as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("cp1252", _as_cp1252)


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, which YAML and JSON tell apart alike. Other bytes are Windows-1252."""
    return data.decode(json.detect_encoding(data), errors="cp1252")


def read_file(path: Path, is_typed: bool = True) -> Document:
    """`is_typed` is False for a file that Paceline wrote, where every character is meant."""
    text = re.sub(r"\r+\n?", "\n", decode(_read_bytes(path)))
    try:
        root = (yaml := new_yaml()).compose(_repair_pasted(text) if is_typed else text)
        if root is None:
            return Document({}, {})
        if not isinstance(root, MappingNode):
            raise InputError(f"{path}:1: expected lines of the form 'key: value'.")
        places = {}
        for count, (name, line, node) in enumerate(_entries(root, path)):
            if count > MAX_ALIASED_VALUES + len(text):
                raise InputError(f"{path} has aliases that expand too far: not a settings file.")
            places[name] = f"{path}:{line}"
            if is_typed and not _PASSED_TO_THE_ENV.isdisjoint(name.split(".")):
                _refuse_yes_or_no(node, f"{places[name]}: {name}")
        values = yaml.constructor.construct_document(root)
    except YAMLError as error:
        raise InputError(_describe_syntax_error(error, text, path)) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from None
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path} has a value that cannot be read: {error}.") from None
    return Document({str(key): value for key, value in values.items()}, places)


def read_pairs(pairs: Iterable[str], flag: str) -> dict[str, Any]:
    """Read KEY=VALUE arguments. Values are YAML, so 3e-4, true and [64, 64] have their types."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (_without_invisible(x).strip() for x in pair.partition("="))
        if not key or not equals:
            raise InputError(f"{flag} {pair!r} should have the form KEY=VALUE.")
        if key in values:
            raise InputError(f"{flag} gives {key} twice. Keep one.")
        values[key] = _read_value(text, f"{flag} {key}")
    return values


def _read_value(text: str, place: str) -> Any:
    if text == "None" or text.startswith("("):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    if text.startswith("{"):
        text = re.sub(r"([{,]\s*\w+:)(?=\S)", r"\1 ", text)  # YAML insists on this space.
    is_structured = text.startswith(("[", "{", "'", '"'))
    if not is_structured and not re.fullmatch(r"[\w.+-]+", text):
        return text  # Free text, in which "#" or ": " must not be taken for YAML.
    try:
        root = (yaml := new_yaml()).compose(_repair_pasted(text))
        _refuse_yes_or_no(root, place)
        for _, _, node in _entries(root, place):
            _refuse_yes_or_no(node, place)
        return yaml.constructor.construct_document(root)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, RecursionError):
        if not is_structured:
            return text
        raise InputError(f"{place}: cannot read {text!r}. Check its brackets and quotes.") from None


def _read_bytes(path: Path) -> bytes:
    with refusing_os_errors(f"read {path}", "Check the path."), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
        if _RUN_CONFIG.match(data):
            return data + file.read()
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB: not a settings file.")
    return data


def _entries(node: Node, source: Path | str, prefix: str = "") -> Iterator[tuple[str, int, Node]]:
    """The dotted name, line and node of every value inside `node`. A duplicate key is refused."""
    if isinstance(node, ScalarNode):
        return
    lines: dict[tuple[object, str], int] = {}
    for number, item in enumerate(node.value):
        key, value = item if isinstance(node, MappingNode) else (item, item)
        name, line = str(number), key.start_mark.line + 1
        if isinstance(node, MappingNode) and isinstance(key, ScalarNode):
            name = key.value
            if (key.tag, name) in lines:
                raise InputError(
                    f"{source}:{line}: duplicate key {name!r}, "
                    f"first set on line {lines[key.tag, name]}. Keep one."
                )
            lines[key.tag, name] = line
        elif key is not value:  # A key such as a tuple, which may hold aliases too.
            yield from _entries(key, source, "?")
        yield prefix + name, line, value
        yield from _entries(value, source, f"{prefix}{name}.")


def _refuse_yes_or_no(node: Node, place: str) -> None:
    """YAML 1.1 reads these as booleans and 1.2 as text, and as text "no" would count as true."""
    if isinstance(node, ScalarNode) and not node.style and node.value.lower() in YAML_1_1_BOOLEANS:
        raise InputError(
            f"{place}: write true or false, or put '{node.value}' in quotes if you mean the word."
        )


def _describe_syntax_error(error: YAMLError, text: str, path: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path} is not a text file. Give a YAML file of 'key: value' lines."
    lines = text.split("\n")
    if "\t" in lines[min(mark.line, len(lines) - 1)]:
        return f"{path}:{mark.line + 1}: YAML does not allow a tab here. Use spaces."
    problem = getattr(error, "problem", "invalid YAML")
    return f"{path}:{mark.line + 1}: {problem}. Each setting is a line 'key: value'."


def _without_invisible(text: str) -> str:
    """Zero-width characters are dropped, except between quotes."""
    return re.sub(rf"({_QUOTED})|[{_INVISIBLE}]", r"\1", text)


def _repair_pasted(text: str) -> str:
    """Undo what word processors and web pages do to YAML's syntax. Raises YAMLError.

    Spaces become plain and quotes straight wherever they are syntax. Text inside a value is kept.
    """
    text = re.sub(rf"(?m)^[ {_ODD_SPACES}]+", _spaces, _without_invisible(text))
    # Each replacement keeps its length, so a value has the same position in both texts.
    plain = re.sub(rf"[{_ODD_SPACES}]", " ", text)
    plain = re.sub(r"(?m)(?<![ \t])[ \t]+$", _spaces, plain)
    plain = re.sub(f"{_QUOTED}|{_CURLY_QUOTED}", _straight_quotes, plain)
    if plain == text:
        return text
    characters = list(plain)
    for token in new_yaml().scan(plain):
        if isinstance(token, ScalarToken):
            quote = int(token.style in ("'", '"'))
            inside = slice(token.start_mark.index + quote, token.end_mark.index - quote)
            characters[inside] = text[inside]
    return "".join(characters)


def _spaces(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _straight_quotes(match: re.Match[str]) -> str:
    return match[0] if match["inside"] is None else f"'{match['inside']}'"
