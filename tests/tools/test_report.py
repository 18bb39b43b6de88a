"""Reports, from made-up folders whose numbers are known and from a real run, in a real browser."""

import csv
import json

import helpers
import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from pages import NASTY, cells, made_up

import paceline as pl
from paceline.display import chart
from paceline.tools.reports import groups, logs
from paceline.tools.reports.finding import find


def grouped(*paths):
    return groups.by_seed(find(paths).runs)


@pytest.fixture
def opened(browser):
    """Opens a file offline. Any request, dialog or error in it fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def open_page(path):
        page = context.new_page()
        for event in "dialog", "pageerror", "console":
            page.on(event, lambda what: trouble.append(str(what)))
        page.on("request", lambda x: trouble.extend([x.url] * (x.url != path.as_uri())))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert trouble == []


def test_only_runs_that_differ_by_seed_alone_are_grouped(tmp_path):
    edit = {"event": "set", "steps": 100, "message": "Set lr=0.1."}
    for name, config in {
        "a0": {},
        "a1": {"seed": 1},
        "again": {},
        "b": {"seed": 2, "env_kwargs": {"size": 9}},
        "edited": {"seed": 3, "events": [edit]},
    }.items():
        made_up(tmp_path / name, [1, 2], **config)
    found = grouped(tmp_path, tmp_path / "a0")
    assert [[run.path.name for run in group.runs] for group in found] == [
        ["a0", "a1"],
        ["again"],
        ["b"],
        ["edited"],
    ]
    assert groups.differing(found) == ["env_kwargs.size", "live edits"]


def test_groups_have_their_own_names_and_uneven_seeds_are_pointed_out(tmp_path):
    for n, returns in enumerate([[1, 2], [1, 2], [1, 2], [1]]):
        made_up(
            tmp_path / f"run-{n}", returns, seed=n, **{"algo": "dqn", "tau": 1} if n > 1 else {}
        )
    found = grouped(tmp_path)
    assert len({group.name for group in found}) == 2
    assert "stop at 100 to 200 steps" in next(groups.cautions(found))
    assert [groups.is_algorithm_specific(key, found) for key in groups.differing(found)] == [
        False,
        True,
    ]


def test_a_line_is_the_mean_of_the_seeds_that_got_that_far():
    def run(*points):
        return chart.points_of([{"steps": x, "y": y} for x, y in points], "y")

    line = chart.line_of([run((0, 0), (10, 10), (20, 4)), run((0, 2), (5, None), (10, 20))])
    np.testing.assert_equal(np.array(line), [[0, 10, 20], [1, 15, 4], [0, 10, 4], [2, 20, 4]])


@given(st.lists(st.floats() | st.integers(), min_size=1, max_size=5))
def test_any_numbers_are_drawn_inside_the_chart(values):
    line = chart.line_of(
        [chart.points_of([{"steps": n, "y": y} for n, y in enumerate(values)], "y")]
    )
    if line is not None:
        points = (
            chart.draw("y", [chart.Series("a", line)], may_be_log=True)
            .split(' points="')[1]
            .split('"')[0]
        )
        pixels = np.array([pair.split(",") for pair in points.split()], float)
        assert ((pixels >= 0) & (pixels <= [560, 280])).all()


@pytest.mark.slow
def test_the_page_compares_groups(tmp_path, opened):
    made_up(tmp_path / "ppo-0", [0, 10, 20])
    made_up(tmp_path / "ppo-1", [0, 20, 40], seed=1)
    made_up(tmp_path / "slow", [5, None, 7], lr=0.1, updates=0.125)
    page = opened(pl.report(tmp_path, out=tmp_path / "report.html"))
    assert cells(page, "#runs")[1:] == [
        ["ppo-*", "30\n20, 40", "0, 1", "finished", "300", "0.5", "100", "0"],
        ["slow", "7", "0", "finished", "300", "0.125", "100", "0"],
    ]
    assert cells(page, "#differing") == [["Runs", "lr"], ["ppo-*", "0.001"], ["slow", "0.1"]]
    assert "from 0.125 to 0.5 updates a step" in page.inner_text(".caution")
    assert page.locator("#time .env").all_inner_texts() == ["60%", "60%"]

    curves = page.get_by_label("Training return", exact=True)
    assert curves.locator("polygon").count() == 1
    box = curves.locator("polyline[data-rank='0']").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 2, box["y"] + 2)
    assert page.inner_text("#readout") == "ppo-*\n30 at 300"
    page.click("#runs tr[data-rank='1']")
    assert curves.locator("polyline:not(.dimmed)").get_attribute("data-name") == "slow"


@pytest.mark.slow
def test_a_real_run_has_its_faults_and_edits_marked(out, opened):
    faulty = {"how": "nan", "at": 40, "marker": str(out.parent / "once")}
    options = {"env_kwargs": faulty, "envs": 2, "report_every": 64, "eval_every": 128}
    with helpers.trainer(toys.Faulty, out=out, **options) as trainer:
        for report in trainer:
            if report.steps == 64:
                trainer.set(lr=0.25)
    done = helpers.run("report", out, "--csv", "numbers.csv", "--out", "a.html", cwd=out.parent)
    assert done.stdout == "Wrote a.html and numbers.csv\n"
    page = opened(out.parent / "a.html")
    curves = page.get_by_label("Training return", exact=True)
    assert "Set lr=0.25" in curves.locator(".mark.edit").text_content()
    assert "nan" in curves.locator(".mark.fault").text_content()
    titles = page.locator("figcaption").all_text_contents()
    assert {"Evaluation return", "policy_loss", "lr"} <= set(titles)
    with (out.parent / "numbers.csv").open(newline="") as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file) if row["loss"]]
    assert losses == [x["loss"] for x in helpers.records(out / "metrics.jsonl") if "loss" in x]


def test_users_text_stays_text(tmp_path, opened):
    fault, name = {"event": "fault", "steps": 100, "message": NASTY}, "=1+1<b>'\"é"
    run = made_up(tmp_path / name, [1, 2], [fault], env_kwargs={NASTY: NASTY})
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"steps": 300, f"@{NASTY}": 1, "x\ud800": 2}) + '\n{"steps": 4')
    made_up(tmp_path / "plain", [1, 2])
    page = opened(pl.report(tmp_path, out=tmp_path / "a.html", csv=tmp_path / "a.csv"))
    assert page.locator("img, b").count() == 0
    assert cells(page, "#differing")[:2] == [["Runs", f"env_kwargs.{NASTY}"], [name, NASTY]]
    assert cells(page, "#events")[1][3] == NASTY
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        header, first, *_ = csv.reader(file)
    assert (first[1], header[-2]) == (f"'{name}", f"'@{NASTY}")


def test_a_damaged_run_is_named_and_the_rest_are_drawn(tmp_path, capfd):
    made_up(tmp_path / "good", [1, 2])
    made_up(tmp_path / "empty", [], seed=1)
    (made_up(tmp_path / "bad", [1]) / "config.yaml").write_text("a: [")
    (tmp_path / "sweep.json").write_text("{")
    (tmp_path / "empty" / "summary.json").write_text('{"status": "failed", "reason": "Jammed."}')
    page = pl.report(tmp_path, out=tmp_path / "a.html").read_text()
    assert "empty failed: Jammed." in page
    assert "its runs are not ranked" in page
    assert "bad is left out" in page
    assert "bad is left out" in capfd.readouterr().err
    assert "Training return" in page


def test_a_damaged_line_is_named_but_one_still_being_written_is_not(tmp_path):
    metrics = made_up(tmp_path / "run", [1, 2]) / "metrics.jsonl"
    first, second = metrics.read_text().splitlines()
    metrics.write_text(f'{first}\n\n{{"steps": 150,}}\n[]\n{second}\n{{"steps": 3')
    found = find([tmp_path])
    assert found.problems == [f"{metrics}:3 is no JSON record, and is left out, with 1 more."]
    assert found.runs[0].metrics.curves["return_mean"].points[:, 1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["missing"], {}, "missing does not exist"),
        (["run/config.yaml"], {}, "holds no run"),
        ([], {}, "at least one"),
        (["run"], {"out": "run/config.yaml"}, r"name of a \.html file"),
        (["run"], {"out": "a.csv"}, "use --csv"),
        (["run"], {"out": "run/config.yaml/a.html"}, "Cannot write"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, runs, options, message):
    monkeypatch.chdir(made_up(tmp_path / "run", [1]).parent)
    with pytest.raises(pl.InputError, match=message):
        pl.report(*runs, **options)


def write_rows(path, steps, mode="w"):
    with path.open(mode) as file:
        file.writelines(
            json.dumps({"steps": n, "y": n % 7, "pad": "x" * (n % 90)}) + "\n" for n in steps
        )


def test_a_long_log_gives_its_end_and_outline_first_and_stays_small(tmp_path):
    write_rows(path := tmp_path / "metrics.jsonl", range(1, 20_001))
    log = logs.MetricsLog(path)
    assert log.read(12)
    early = log.curves["y"]
    assert (early.last_steps, early.last) == (20_000, 20_000 % 7)
    assert early.points[0, 0] < 5000
    assert 0.1 < log.share_read < 0.15
    while log.read(7):
        pass
    assert log.curves["y"].total == sum(n % 7 for n in range(1, 20_001))  # Each line, once.
    assert 100 < len(log.curves["y"].points) <= logs.MAX_POINTS + 1
    np.testing.assert_allclose(log.curves["y"].points[:, 1], 3, atol=0.2)


def test_a_log_is_followed_as_it_grows_and_when_a_resume_rewrites_it(tmp_path):
    write_rows(path := tmp_path / "metrics.jsonl", [1, 2])
    log = logs.MetricsLog(path)

    def steps_after(text):
        with path.open("a") as file:
            file.write(text)
        log.read(10)
        return log.curves["y"].points[:, 0].tolist()

    assert steps_after('{"steps": 3, ') == [1, 2]
    assert steps_after('"y": 0}\n{"steps": 4, "y": 0}') == steps_after("\n") == [1, 2, 3, 4]
    write_rows(path, [1, 5, 6, 7, 8])
    assert (steps_after(""), log.problem) == ([1, 5, 6, 7, 8], "")


@pytest.mark.slow
def test_the_first_table_has_each_policys_return_and_no_blend(tmp_path, opened):
    row = {"steps": 9, "return_mean": 0, "wolf/return_mean": 8, "hare/return_mean": -8}
    evaluation = {"steps": 9, "eval/return_mean": 1, "eval/wolf/return_mean": 3}
    metrics = made_up(tmp_path / "tag", []) / "metrics.jsonl"
    metrics.write_text(f"{json.dumps(row)}\n{json.dumps(evaluation)}\n")
    page = opened(pl.report(tmp_path, out=tmp_path / "a.html"))
    assert cells(page, "#runs")[1][1:3] == ["wolf 8\nhare -8", "wolf 3"]
