import sys
from pathlib import Path

import pytest
from hypothesis import settings

from paceline.nets import runtime

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _jax_starts_as_in_training():
    runtime.start()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def build(tmp_path):
    """The fake game, as a built one. It is named without its suffix, as people do."""
    path = tmp_path / "My Game.x86_64"
    game = Path(__file__).with_name("fake_game.py")
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{game}" "$@"\n')
    path.chmod(0o755)
    return path.with_suffix("")
