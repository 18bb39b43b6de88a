"""The kinds of value that a setting can have, and the spellings accepted for each."""

import numbers
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

_MULTIPLIERS = {"k": 10**3, "K": 10**3, "M": 10**6}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|min|[smhd])\s*"
_FLAGS = dict.fromkeys(("true", "yes", "on"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "none"), False)
_LARGEST_COUNT = 2**63 - 1


def _decimal(value: Any) -> Decimal:
    """Read 3e-4, 5.0e5, 1_000_000 or 100k, from a string or a number, without rounding."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError("should be a number")
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if "," in text:
        raise ValueError("should be a number without commas, such as 0.001 or 1_000_000")
    multiplier = _MULTIPLIERS.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if multiplier > 1 else text)
    except InvalidOperation:
        raise ValueError("should be a number, such as 3e-4, 0.99 or 1_000_000") from None
    if not number.is_finite() or number.adjusted() > 30:
        raise ValueError("should be a finite number")
    return number * multiplier


def read_real(value: Any) -> float:
    return float(_decimal(value))


def _whole(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(\.\d{3})+", value.strip()):
        raise ValueError("should be a whole number without dots, such as 100_000")
    number = _decimal(value)
    if number != number.to_integral_value():
        raise ValueError("should be a whole number")
    if abs(number) > _LARGEST_COUNT:
        raise ValueError(f"should be at most {_LARGEST_COUNT}")
    return int(number)


def _seconds(value: Any) -> float:
    """Read 90, 90s, 15m, 1h30m or 23:00:00."""
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(float(n) * _SECONDS[unit] for n, unit in re.findall(_DURATION_PART, text))
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return float(3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3]))
    try:
        return read_real(value)
    except ValueError:
        raise ValueError("should be a time, such as 90 (seconds), 15m or 1h30m") from None


def _widths(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\s*,\s*\d+)+", value):
        return value.split(",")
    if not isinstance(value, list | tuple):
        raise ValueError("should be a list of layer widths, such as [64, 64]")
    return value


def flag_or(kind: Any) -> BeforeValidator:
    """For a setting that is true, false, or a value of `kind`."""

    def read(value: Any) -> Any:
        if (word := str(value).lower()) in _FLAGS:
            return _FLAGS[word]
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            should = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise ValueError(f"is true or false, or else {should}") from None

    return BeforeValidator(read)


def _keys(value: Any) -> tuple[str, ...]:
    """Read [image, direction], image,direction or just image."""
    keys = value.split(",") if isinstance(value, str) else value
    keys = [keys] if type(keys) is int else keys
    if not (keys and isinstance(keys, list | tuple) and all(type(x) in (str, int) for x in keys)):
        raise ValueError("should be a list of the observation's keys, such as [image, position]")
    return tuple(str(key).strip() for key in keys)


Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Real = Annotated[float, BeforeValidator(read_real)]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Share = Annotated[Real, Field(ge=0, le=1)]
PositiveShare = Annotated[Real, Field(gt=0, le=1)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Keys = Annotated[tuple[str, ...], BeforeValidator(_keys)]
Widths = Annotated[tuple[Annotated[Count, Field(le=16_384)], ...], BeforeValidator(_widths)]
