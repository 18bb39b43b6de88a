"""Paceline's YAML: version 1.2, with tags for the Python types that env arguments often have."""

import functools
import io
import json
import re
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import Node
from ruamel.yaml.representer import RepresenterError, SafeRepresenter

from paceline.errors import InputError

YAML_1_1_BOOLEANS = frozenset({"yes", "no", "on", "off"})
DEFAULT_FACTORIES = {x.__name__: x for x in (bool, int, float, str, list, dict, set)}
"""Those that a stored `defaultdict` may have."""

_PLAIN_TEXT = re.compile(r"[A-Za-z_/][\w./:-]*( [\w./:-]+)*")
_SEQUENCE_TAGS: dict[type, str] = {tuple: "!tuple", set: "!set", frozenset: "!frozenset"}
_DICT_TAGS: dict[str, Any] = {"!ordered": OrderedDict, "!counter": Counter} | {
    f"!default-{name}": functools.partial(defaultdict, x) for name, x in DEFAULT_FACTORIES.items()
}
_LONG_JSON = 2000  # Characters. The YAML parser takes 50 times as long over a list as JSON's.


class _Constructor(SafeConstructor):
    def construct_tagged_sequence(self, node: Node) -> Any:
        (kind,) = (kind for kind, tag in _SEQUENCE_TAGS.items() if tag == node.tag)
        return kind(self.construct_sequence(node, deep=True))

    def construct_tagged_dict(self, node: Node) -> Any:
        return _DICT_TAGS[str(node.tag)](self.construct_mapping(node, deep=True))

    def construct_namedtuple(self, node: Node) -> Any:
        """In a new class with the same name and fields, since nothing is ever imported."""
        name, fields = self.construct_sequence(node, deep=True)
        return namedtuple(name, fields, rename=True)(*fields.values())

    def construct_numpy(self, node: Node) -> Any:
        dtype, number = self.construct_sequence(node, deep=True)
        return np.dtype(dtype).type(number)


# A date is never a setting's type, so it stays text.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda self, node: str(node.value))
_Constructor.add_constructor("!path", lambda self, node: Path(self.construct_scalar(node)))
_Constructor.add_constructor("!json", lambda self, node: json.loads(self.construct_scalar(node)))
_Constructor.add_constructor("!namedtuple", _Constructor.construct_namedtuple)
_Constructor.add_constructor("!numpy", _Constructor.construct_numpy)
for _tag in _DICT_TAGS:
    _Constructor.add_constructor(_tag, _Constructor.construct_tagged_dict)
for _tag in _SEQUENCE_TAGS.values():
    _Constructor.add_constructor(_tag, _Constructor.construct_tagged_sequence)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str, tag: str = "tag:yaml.org,2002:str") -> Node:
        """Only double quotes have escapes for every character."""
        is_plain = _PLAIN_TEXT.fullmatch(text) and text.lower() not in YAML_1_1_BOOLEANS
        return self.represent_scalar(tag, text, style=None if is_plain else '"')

    def represent_any_list(self, items: list[Any]) -> Node:
        if _is_json(items) and len(text := json.dumps(items)) > _LONG_JSON:
            return self.represent_scalar("!json", text, style="'")
        return self.represent_sequence("tag:yaml.org,2002:seq", items)

    def represent_tagged_sequence(self, items: Any) -> Node:
        ordered = items if isinstance(items, tuple) else sorted(items, key=repr)
        # On one line, the library miswrites a mapping inside it, and a long key.
        is_flat = len(items) < 10 and all(type(x) is int and abs(x) < 2**63 for x in items)
        return self.represent_sequence(_SEQUENCE_TAGS[type(items)], ordered, flow_style=is_flat)

    def represent_tagged_dict(self, mapping: Any) -> Node:
        tag = "!counter" if isinstance(mapping, Counter) else "!ordered"
        if isinstance(mapping, defaultdict):
            tag = f"!default-{getattr(mapping.default_factory, '__name__', None)}"
        return self.represent_mapping(tag, mapping)

    def represent_namedtuple(self, items: Any) -> Node:
        return self.represent_sequence("!namedtuple", [type(items).__name__, items._asdict()])

    def represent_numpy(self, number: np.generic) -> Node:
        return self.represent_sequence("!numpy", [type(number).__name__, number.item()])


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(list, _Representer.represent_any_list)
_Representer.add_multi_representer(tuple, _Representer.represent_namedtuple)
_Representer.add_multi_representer(Path, lambda self, x: self.represent_text(str(x), "!path"))
_Representer.add_multi_representer(np.generic, _Representer.represent_numpy)
for _class in OrderedDict, Counter, defaultdict:
    _Representer.add_representer(_class, _Representer.represent_tagged_dict)
for _kind in _SEQUENCE_TAGS:
    _Representer.add_representer(_kind, _Representer.represent_tagged_sequence)


def new_yaml() -> YAML:
    """One for each use, since it keeps the state of a parse."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.default_flow_style, yaml.width = False, 2**30  # Folding a line can alter its text.
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    return yaml


def to_yaml(values: Mapping[str, Any]) -> str:
    try:
        new_yaml().dump(dict(values), text := io.StringIO())
    except RepresenterError as error:
        raise InputError(f"A setting cannot be stored ({error}). Give plain data.") from None
    return text.getvalue()


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return type(value) in (str, int, float, bool, type(None))
