"""Settings as text: YAML files as editors really save them, and KEY=VALUE pairs."""

import ast
import codecs
import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from paceline.errors import InputError

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 20_000  # After aliases expand, which a few lines can make astronomical.

# UTF-32's marks begin with UTF-16's, so they are tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff\x1a]")
_CURLY_QUOTED = re.compile("(?<=[ \\[{,])[\u2018\u201c]([^\u2019\u201d'\"\n]*)[\u2019\u201d]")


class Document(NamedTuple):
    """The contents of a settings file, and the "file:line" of each key, such as "a" or "a.b.0"."""

    values: dict[str, Any]
    places: dict[str, str]


def read_file(path: Path) -> Document:
    text = _clean(decode(_read_bytes(path)))
    try:
        root = _yaml().compose(text)
        if root is None:
            return Document({}, {})
        if not isinstance(root, MappingNode):
            raise InputError(f"{path}:1: expected lines of the form 'key: value'.")
        _check_structure(root, path)
        values = _yaml().load(text)
    except YAMLError as error:
        raise InputError(_describe_syntax_error(error, text, path)) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from None
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} has a value that cannot be read: {error}.") from None
    places = {key: f"{path}:{line}" for key, line in _lines(root, "")}
    return Document({str(key): value for key, value in values.items()}, places)


def read_pairs(pairs: Iterable[str], flag: str) -> dict[str, Any]:
    """Read KEY=VALUE arguments. Values are YAML, so 3e-4, true and [64, 64] have their types."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in _clean(pair).partition("="))
        if not key or not equals:
            raise InputError(f"{flag} {pair!r} should have the form KEY=VALUE.")
        if key in values:
            raise InputError(f"{flag} gives {key} twice. Keep one.")
        values[key] = _read_value(text, f"{flag} {key}")
    return values


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(dict(values), text)
    return text.getvalue()


def _lines(node: Node, prefix: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, ScalarNode):
        return
    for number, item in enumerate(node.value):
        key, value = item if isinstance(node, MappingNode) else (item, item)
        name = f"{prefix}{key.value if isinstance(node, MappingNode) else number}"
        yield name, key.start_mark.line + 1
        yield from _lines(value, f"{name}.")


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    # A date is never a setting's type, and would not survive being stored as JSON.
    yaml.constructor.yaml_constructors = {
        **yaml.constructor.yaml_constructors,
        "tag:yaml.org,2002:timestamp": lambda constructor, node: node.value,
        # An env's arguments must come back as the types that they were.
        "!tuple": lambda constructor, node: tuple(constructor.construct_sequence(node, deep=True)),
        "!path": lambda constructor, node: Path(constructor.construct_scalar(node)),
    }
    yaml.representer.yaml_representers = {
        **yaml.representer.yaml_representers,
        tuple: lambda representer, value: representer.represent_sequence("!tuple", value),
        type(Path()): lambda representer, value: representer.represent_scalar("!path", str(value)),
    }
    return yaml


def _read_value(text: str, place: str) -> Any:
    if text == "None" or text.startswith("("):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    if text.lower() in ("yes", "no", "on", "off"):  # As text, "no" would count as true.
        raise InputError(f"{place}: write true or false, or \"'{text}'\" if you mean the word.")
    if text.startswith("{"):
        text = re.sub(r"([{,]\s*\w+:)(?=\S)", r"\1 ", text)  # YAML insists on this space.
    is_structured = text.startswith(("[", "{", "'", '"'))
    if not is_structured and not re.fullmatch(r"[\w.+-]+", text):
        return text  # Free text, in which "#" or ": " must not be taken for YAML.
    try:
        return _yaml().load(text)
    except (YAMLError, ValueError, TypeError, RecursionError):
        if not is_structured:
            return text
        raise InputError(f"{place}: cannot read {text!r}. Check its brackets and quotes.") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB: not a settings file.")
    return data


def decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _clean(text: str) -> str:
    """Undo what word processors, web pages and other systems' line ends do to text."""
    text = _INVISIBLE.sub("", _ODD_SPACES.sub(" ", text))
    text = re.sub(r"[ \t]+$", "", re.sub(r"\r+\n?", "\n", text), flags=re.MULTILINE)
    return _CURLY_QUOTED.sub(r"'\1'", text)


def _check_structure(root: Node, path: Path) -> None:
    """Refuse duplicate keys, and aliases that expand without end."""
    unvisited = [root]
    for _ in range(MAX_VALUES):
        if not unvisited:
            return
        node = unvisited.pop()
        if isinstance(node, MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise InputError(f"{path}:{line}: a key should be a plain name.")
                if key.value in lines:
                    raise InputError(
                        f"{path}:{line}: duplicate key {key.value!r}, "
                        f"first set on line {lines[key.value]}. Keep one."
                    )
                lines[key.value] = line
                unvisited.append(value)
        elif not isinstance(node, ScalarNode):
            unvisited.extend(node.value)
    raise InputError(f"{path} holds over {MAX_VALUES:,} values: not a settings file.")


def _describe_syntax_error(error: YAMLError, text: str, path: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path} is not a text file. Give a YAML file of 'key: value' lines."
    lines = text.split("\n")
    if "\t" in lines[min(mark.line, len(lines) - 1)]:
        return f"{path}:{mark.line + 1}: YAML does not allow a tab here. Use spaces."
    problem = getattr(error, "problem", "invalid YAML")
    return f"{path}:{mark.line + 1}: {problem}. Each setting is a line 'key: value'."
