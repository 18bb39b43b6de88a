import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # As the command does: tracing makes many objects and little garbage.

# Most of the tests' time is compiling, which these halve. A JAX that has dropped one would abort.
QUICK_COMPILING = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false"
)
if "XLA_FLAGS" not in os.environ:
    probe = [sys.executable, "-c", "import jax; jax.numpy.zeros(2) + 1"]
    flags = {**os.environ, "XLA_FLAGS": QUICK_COMPILING}
    is_known = not subprocess.run(probe, env=flags, capture_output=True, timeout=120).returncode
    os.environ["XLA_FLAGS"] = QUICK_COMPILING * is_known
# Shared by all the tests and their processes, since many of them compile the same code.
CACHE = Path(__file__).parents[1] / ".pytest_cache" / f"jax-{sys.platform}"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(autouse=True, scope="session")
def _jax_starts_as_in_training():
    from paceline.nets import runtime

    runtime.start()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def build(tmp_path):
    """The fake Unity game, as a built one."""
    import helpers

    return helpers.executable(tmp_path / "My Game", helpers.TESTS / "fake_game.py")


def pytest_collection_modifyitems(items):
    other_system = "posix" if sys.platform == "win32" else "windows"
    items[:] = [item for item in items if not item.get_closest_marker(other_system)]
