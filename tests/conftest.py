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
