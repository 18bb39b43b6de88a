"""The scripts in examples/rllib at their full length. The tests shorten three.

python benchmarks/rllib_scripts.py [WORD...]
"""

import contextlib
import sys
import tempfile
import time

import common

LAST_LINES = {
    "tuner": "Iterations: 3",
    "build_and_train": "Trials: 3",
    "dreamer_in_a_loop": "Run 9 102400 102400 5120",
    "more_workers": "Workers 7 0.250",
}

if __name__ == "__main__":
    verdicts, examples = common.Verdicts(), common.HERE.absolute().parent / "examples" / "rllib"
    for name, wanted in common.selected(LAST_LINES).items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            began = time.perf_counter()
            lines = common.output_of([sys.executable, examples / f"{name}.py"]).splitlines()
        text = f"{name}: {time.perf_counter() - began:.0f} s, ending with {lines[-2:]}"
        has_learned = name != "more_workers" or all(float(x.split()[3]) >= 150 for x in lines[-2:])
        verdicts.add(lines[-1].startswith(wanted) and has_learned, text)
    verdicts.exit()
