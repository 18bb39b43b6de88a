"""Thirty runs in one process, a third of them abandoned: does anything grow from the third on?"""

import statistics
import tempfile
import time

import common
import psutil

import paceline as pl


def one_run(number: int, folder: str) -> None:
    trainer = pl.Trainer(
        "CartPole-v1",
        "dqn",
        steps=4000,
        seed=number,
        eval_every=2000,
        out=f"{folder}/{number}",
        progress=False,
    )
    for report in trainer:
        if number % 3 == 1 and report.steps > 2000:
            return


def main() -> None:
    me, counts, memory, seconds = psutil.Process(), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(30):
            began = time.perf_counter()
            one_run(number, folder)
            seconds.append(time.perf_counter() - began)
            time.sleep(0.1)  # For ended threads to leave the system's count.
            counts.append((me.num_fds(), me.num_threads(), len(me.children(recursive=True))))
            memory.append(me.memory_info().rss / 1e6)

    verdicts = common.Verdicts()
    names = "descriptors", "threads", "processes"
    for name, series in zip(names, zip(*counts[2:], strict=True), strict=True):
        verdicts.add(max(series) <= series[0], f"{name}: {series[0]}, then at most {max(series)}")
    growth = memory[-1] / memory[2] - 1
    verdicts.add(growth < 0.1, f"memory: {memory[2]:.0f} MB, then {memory[-1]:.0f} ({growth:+.1%})")
    whole = [s for number, s in enumerate(seconds) if number >= 2 and number % 3 != 1]
    early, late = statistics.median(whole[:9]), statistics.median(whole[-9:])
    spread = statistics.stdev(whole[:9])
    verdicts.add(
        late <= early + spread, f"a run: {early:.2f} +/- {spread:.2f} s early, {late:.2f} s late"
    )
    verdicts.exit()


if __name__ == "__main__":
    main()
