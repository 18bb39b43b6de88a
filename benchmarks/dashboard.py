"""How soon the dashboard opens in Chromium, and the memory that it and `report` need.

The folders are copies of one real run, with its rows of metrics repeated.
"""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import common
import psutil
from playwright.sync_api import Browser, sync_playwright

CASES = {"200 runs of 5,000 rows": (200, 5000), "One run of 1,000,000 rows": (1, 10**6)}
MOST_SECONDS, MOST_MB = 2, 200


def copies(run: Path, folder: Path, count: int, rows: int) -> Path:
    real = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rests = [json.dumps({k: x for k, x in record.items() if k != "steps"})[1:] for record in real]
    config = (run / "config.yaml").read_text()
    for number in range(count):
        copy = shutil.copytree(run, folder / f"run-{number}")
        (copy / "config.yaml").write_text(config.replace("gamma: 0.9", f"gamma: 0.{number}", 1))
        with (copy / "metrics.jsonl").open("w") as file:
            each = (rests[n * len(rests) // rows] for n in range(rows))
            file.writelines(f'{{"steps": {100 * n}, {rest}\n' for n, rest in enumerate(each, 1))
    return folder


def peak_mb(process: psutil.Process) -> float:
    """So far. It reads Linux's own record."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def dashboard(folder: Path, browser: Browser) -> tuple[float, float, float, float]:
    """Seconds to its address, to a page with curves, and until all of those is read. Then MB."""
    command = [*common.PACELINE, "dashboard", folder, "--port", "0", "--no-browser"]
    page, began = browser.new_page(), time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address, listening = server.stdout.readline().split()[-1], time.perf_counter()
            page.goto(address)
            page.locator("#learning polyline").first.wait_for()
            opened = time.perf_counter()
            page.locator("#reading").wait_for(state="detached", timeout=600_000)
            read = time.perf_counter()
            return listening - began, opened - listening, read - listening, peak_mb(server)
        finally:
            page.close()
            server.kill()


def report(folder: Path) -> tuple[float, float]:
    """Seconds and MB."""
    began, peak = time.perf_counter(), 0.0
    command = [*common.PACELINE, "report", folder, "--out", folder / "report.html"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = peak_mb(process)
            except IndexError:  # It has just ended.
                break
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def main() -> None:
    verdicts = common.Verdicts()
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        common.train(run := Path(temporary, "real"), "CartPole-v1", "--eval-every", 20_000)
        for name, size in CASES.items():
            folder = copies(run, Path(temporary, "runs"), *size)
            start, opens, read, megabytes = dashboard(folder, browser)
            text = f"starts in {start:.1f} s, opens in {opens:.1f} s, is read in {read:.0f} s"
            is_met = opens < MOST_SECONDS and megabytes < MOST_MB
            verdicts.add(is_met, f"{name}: the dashboard {text}, and takes {megabytes:.0f} MB")
            seconds, megabytes = report(folder)
            verdicts.add(
                megabytes < MOST_MB, f"{name}: report takes {seconds:.0f} s, {megabytes:.0f} MB"
            )
            shutil.rmtree(folder)
    verdicts.exit()


if __name__ == "__main__":
    main()
