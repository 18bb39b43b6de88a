"""Each example runs as a user would run it, and must reach its return."""

import importlib.util

import helpers
import pytest

EXAMPLES = helpers.TESTS.parent / "examples"
RETURNS = {
    "own_simulator": 4,
    "manual_loop": 475,
    "custom_parts": 0.95,
    "torch_agent": 150,
    "runs_in_a_loop": 80,
}


def final_return(script, folder):
    output = helpers.run_python(script, cwd=folder, env=helpers.AS_USERS_COMPILE)
    return float(output.splitlines()[-1].removeprefix("Return:"))


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path):
    if "import torch" in script.read_text() and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    assert final_return(script, tmp_path) >= RETURNS[script.stem]


@pytest.mark.slow
def test_the_manual_loop_is_short_and_takes_dqn_by_changing_one_line(tmp_path):
    lines = (EXAMPLES / "manual_loop.py").read_text().splitlines()
    assert len(lines) < 30
    (at,) = (number for number, line in enumerate(lines) if "# Or " in line)
    lines[at] = "algo, change = " + lines[at].partition("# Or ")[2]
    (tmp_path / "loop.py").write_text("\n".join(lines))
    assert final_return(tmp_path / "loop.py", tmp_path) >= 475
