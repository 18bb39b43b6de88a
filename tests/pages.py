"""Made-up run folders, and reading a page in the browser."""

import json

from paceline.runs.folder import RunFolder

NASTY = "</script><img src=x onerror=alert(1)>\"'&{{7*7}}"


def made_up(path, returns, events=(), updates=0.5, **config):
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.run_id()
    folder.write_config({"env": "Maze", "algo": "ppo", "seed": 0, "lr": 0.001, **config})
    records = (
        {"steps": 100 * n, "updates": 100 * n * updates, "seconds": n, "return_mean": x}
        | {"loss": 1 / n, "time/env_s": 0.6, "time/acting_s": 0.2, "time/learning_s": 0.5}
        for n, x in enumerate(returns, 1)
    )
    for file, lines in (folder.metrics, records), (folder.events, events):
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    folder.summary.write_text('{"status": "finished"}')
    return path


def cells(page, table):
    rows = page.locator(f"{table} tr").all()
    return [[x.strip() for x in row.locator("th, td").all_inner_texts()] for row in rows]
