"""The dashboard: its guards through Flask's client, and its jobs in a browser on a live run."""

import contextlib
import json
import re
import subprocess
from urllib.parse import urlsplit
from urllib.request import urlopen

import helpers
import judged
import pytest
from pages import NASTY, made_up
from playwright.sync_api import expect

import paceline as pl
from paceline.tools.dashboard.page import Dashboard
from paceline.tools.dashboard.server import create_app

expect.set_options(timeout=60_000)


@pytest.fixture
def runs(tmp_path):
    made_up(tmp_path / "runs" / "first", [1, 2])
    return tmp_path / "runs"


def client_for(runs):
    return create_app(Dashboard([runs], "secret"), "secret").test_client()


def ids_in(page):
    return re.findall(r'id="pick-(\w+)"', page)


@pytest.mark.parametrize(
    ("query", "headers", "status"),
    [
        ("token=secret", {}, 200),
        ("token=secret", {"Host": "127.0.0.1:9", "Origin": "http://127.0.0.1:9"}, 200),
        ("", {}, 403),
        ("token=s%C3%A9cret", {}, 403),
        ("token=secret", {"Host": "localhost.example"}, 403),
        ("token=secret", {"Origin": "http://localhost:9"}, 403),
        ("token=secret", {"Origin": "null"}, 403),
    ],
)
def test_every_route_needs_the_token_and_its_own_host_and_origin(runs, query, headers, status):
    client = client_for(runs)
    (run,) = ids_in(client.get("/?token=secret").text)
    (runs / "first" / "videos").mkdir()
    (runs / "first" / "videos" / "a.gif").write_bytes(b"GIF")
    for path in "/", "/sections", f"/runs/{run}/media/a.gif":
        with client.get(f"{path}?{query}", headers=headers) as response:
            assert response.status_code == status
    for action in "save", "stop":
        response = client.post(f"/runs/{run}/{action}?{query}", headers=headers)
        assert response.status_code == (400 if status == 200 else 403)


@pytest.mark.posix
def test_it_reads_nothing_outside_its_folders(runs, tmp_path):
    outside = made_up(tmp_path / "outside", [1], env="PRIVATE")
    (secret := outside / "secret.gif").write_text("PRIVATE")
    (runs / "linked").symlink_to(outside)
    (made_up(runs / "leaky", [1]) / "output.log").symlink_to(secret)
    (runs / "first" / "videos").mkdir()
    (runs / "first" / "videos" / "a.gif").symlink_to(secret)
    (runs / "first" / "summary.json").unlink()
    stack = {"name": "worker 0", "doing": "step", "envs": [0], "seconds": 9}
    beat = {"processes": [stack | {"stack": [[str(secret), 1, "step"]]}]}
    (runs / "first" / "status.json").write_text(json.dumps(beat))
    (runs / "sweep").mkdir()
    sweep = {
        "version": 1,
        "settings": {},
        "metric": "loss",
        "mode": "max",
        "seeds": [0],
        "runs": {},
    }
    sweep |= {"trials": {"../../outside": {}}, "listed": ["../../outside"]}
    (runs / "sweep" / "sweep.json").write_text(json.dumps(sweep))

    client = client_for(runs)
    page = client.get("/?token=secret").text
    (run,) = ids_in(page)
    assert "secret.gif:1, in step" in page
    assert (page.count("leads out of the given folders"), "PRIVATE" in page) == (3, False)
    for name in "a.gif", "..%2Fconfig.yaml", "../../../outside/secret.gif":
        assert client.get(f"/runs/{run}/media/{name}?token=secret").status_code == 404


def test_damaged_files_cost_only_their_own_run(runs):
    (made_up(runs / "bad", [1]) / "config.yaml").write_text("a: [")
    (made_up(runs / "odd", [1]) / "status.json").write_text('{"time": "noon"}')
    page = client_for(runs).get("/?token=secret").text
    assert (len(ids_in(page)), page.count("is left out")) == (1, 2)


def test_an_empty_folder_waits_for_its_first_run(tmp_path):
    client = client_for(tmp_path)
    assert "no run here yet" in client.get("/?token=secret").text
    made_up(tmp_path / "late", [1, 2])
    assert "Training return" in client.get("/sections?token=secret").text
    with pytest.raises(pl.InputError, match="does not exist"):
        client_for(tmp_path / "missing")


@contextlib.contextmanager
def served(runs):
    flags = "--port", 0, "--no-browser"
    with helpers.started("dashboard", runs, *flags, stdout=subprocess.PIPE, text=True) as server:
        yield server, server.stdout.readline().split()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 375])
def test_a_training_run_is_watched_and_steered_in_a_browser(runs, tmp_path, browser, width):
    made_up(runs / "=<b>", [3, 4], [{"event": "fault", "steps": 1, "message": NASTY}], env=NASTY)
    out, gate, trouble, hosts = runs / "live", tmp_path / "gate", [], set()
    flags = "--steps", "1e8", "--envs", 2, "--out", out, "--set", "report_every=64"
    flags += "--eval-every", 512, "--eval-video", "gif", "--env-arg", f"gate={gate}"
    with (
        helpers.started("train", "judged:Sticking", *flags, *helpers.SMALL_FLAGS) as trainer,
        browser.new_context(viewport={"width": width, "height": 800}) as context,
    ):
        with served(runs) as (_, address):
            page = context.new_page()
            for event in "dialog", "pageerror":
                page.on(event, lambda what: trouble.append(str(what)))
            page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
            page.goto(address)
            expect(page.locator("#events")).to_contain_text(NASTY)
            page.get_by_role("link", name="live").click()
            curves = page.get_by_label("Training return", exact=True)
            expect(curves.locator("polyline")).to_have_count(1)
            line = curves.locator("polyline")
            expect(line).not_to_have_attribute("data-values", line.get_attribute("data-values"))
            expect(page.locator("#time")).to_be_visible()
            expect(page.locator(".media img").first).to_have_js_property("naturalWidth", 192)

            page.get_by_text("The end of the log").click()
            page.get_by_label("Setting", exact=True).select_option("lr")
            for value, answer in ("-1", "lr should be"), ("0.25", "lr"):
                page.get_by_label("New value").fill(value)
                page.get_by_role("button", name="Set", exact=True).click()
                expect(page.get_by_role("status")).to_contain_text(answer)
            expect(curves.locator(".mark.edit")).to_contain_text("Set lr=0.25")
            page.get_by_role("button", name="Save a checkpoint").click()
            expect(curves.locator(".mark.save")).to_have_count(1)
            expect(page.locator(".log")).to_contain_text("Saving a checkpoint")
            expect(page.locator(".log")).to_be_visible()

            gate.touch()
            expect(page.locator("tr.stuck pre").first).to_contain_text("judged.py")
            page.screenshot(path=tmp_path / "stuck.png", full_page=True)
            gate.unlink()
            page.get_by_label("Compare =<b>").check()
            expect(curves.locator("polyline")).to_have_count(2)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("b, img[src=x]").count() == 0
        expect(page.locator("#offline")).to_be_visible()
        assert pl.status(out)["status"] == "running"

        with served(runs) as (_, address):
            page.goto(address)
            page.get_by_role("button", name="Stop the run").click()
            expect(curves.locator(".mark.stop")).to_have_count(1)
            page.screenshot(path=tmp_path / "stopped.png", full_page=True)
            assert trainer.wait(60) == 0
            assert urlopen(address, timeout=60).headers["X-Content-Type-Options"] == "nosniff"
    (saved,) = helpers.events(out, "save")
    assert saved["steps"] in [event["at"] for event in helpers.events(out, "checkpoint")]
    assert (helpers.summary(out)["reason"], trouble) == ("a stop request", [])
    assert hosts == {"127.0.0.1"}


@pytest.mark.slow
def test_stop_ends_the_run_that_is_going_and_no_later_one(out):
    with helpers.trainer(judged.Counted, out=out, steps=10**8, workers=0) as running:
        next(reports := iter(running))
        assert "has stopped" in pl.stop(out)
        list(reports)
    assert (running.summary["status"], pl.stop(out)) == ("interrupted", f"{out} is not running.")
    (out / ".stop").touch()  # As if the trainer had been killed before it read this.
    more = running.summary["steps"] + 64
    assert helpers.train(judged.Counted, out=out, steps=more, resume=True).agent.steps >= more
