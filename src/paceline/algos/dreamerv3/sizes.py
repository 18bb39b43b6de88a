"""The named sizes of the networks."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator


class Size(NamedTuple):
    recurrent: int
    width: int
    variables: int
    classes: int
    """The stochastic state is `variables` choices, each among this many."""
    depth: int
    """The convolutions have multiples of this many channels."""
    layers: int
    """In the vector encoder and decoder, the actor and the critic."""


SIZES = {
    "tiny": Size(128, 64, 16, 8, 4, 2),
    # The 2025 paper's, named for their rough number of weights.
    "1M": Size(512, 64, 32, 4, 4, 3),
    "12M": Size(2048, 256, 32, 16, 16, 3),
    "25M": Size(3072, 384, 32, 24, 24, 3),
    "50M": Size(4096, 512, 32, 32, 32, 3),
    "100M": Size(6144, 768, 32, 48, 48, 3),
    "200M": Size(8192, 1024, 32, 64, 64, 3),
    # The 2023 paper's.
    "XS": Size(256, 256, 32, 32, 24, 1),
    "S": Size(512, 512, 32, 32, 32, 2),
    "M": Size(1024, 640, 32, 32, 48, 3),
    "L": Size(2048, 768, 32, 32, 64, 4),
    "XL": Size(4096, 1024, 32, 32, 96, 5),
}


def _name(value: Any) -> str:
    for name in SIZES:
        if name.lower() == str(value).strip().lower().removeprefix("size"):
            return name
    raise ValueError(f"should be one of {', '.join(SIZES)}")


SizeName = Annotated[str, BeforeValidator(_name)]
