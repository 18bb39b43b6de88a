"""Undoes what word processors and web pages do to YAML's syntax. Text inside a value is kept."""

import re

from ruamel.yaml.tokens import ScalarToken

from paceline.settings.yaml_format import new_yaml

_ODD_SPACES = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
_INVISIBLE = "\u200b\u2060\ufeff\x1a"
_VALUE_START = r"(?<![^\s\[{,])"
_QUOTED = rf"""{_VALUE_START}(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\n]|'')*')"""
_CURLY_QUOTED = rf"""{_VALUE_START}[\u2018\u201c](?P<inside>[^\u2019\u201d'"\n]*)[\u2019\u201d]"""


def without_invisible(text: str) -> str:
    """Zero-width characters are dropped, except between quotes."""
    return re.sub(rf"({_QUOTED})|[{_INVISIBLE}]", r"\1", text)


def repaired(text: str) -> str:
    """With plain spaces and straight quotes wherever they are syntax. Raises YAMLError."""
    text = re.sub(rf"(?m)^[ {_ODD_SPACES}]+", _spaces, without_invisible(text))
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
