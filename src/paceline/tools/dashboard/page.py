"""The dashboard's page: a list of the runs, the live state of some, and a report on the chosen."""

import dataclasses
import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from paceline.display import chart
from paceline.errors import InputError
from paceline.runs.folder import RunFolder, StrPath
from paceline.tools.dashboard import details
from paceline.tools.reports import page as report
from paceline.tools.reports.finding import ReportInput, RunFinder
from paceline.tools.reports.groups import by_seed
from paceline.tools.reports.runs import RunData

_SCRIPT = report.SCRIPT + (Path(__file__).parent / "templates" / "live.js").read_text("utf-8")
CONTENT_POLICY = (
    f"{report.content_policy(_SCRIPT)}; img-src data: 'self'; media-src 'self'; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
)

_DRAWN_UNASKED, _MAX_DRAWN, _MAX_DETAILED = 12, 64, 3
_READING_SECONDS = 0.4  # In each request. A long file's curves get finer from one to the next.


class Dashboard:
    """Thread-safe. A run goes by an id, so that no request can name a path."""

    def __init__(self, paths: Sequence[StrPath], token: str) -> None:
        self._finder, self._token = RunFinder(paths, is_confined=True), token
        for path in (path for path in self._finder.paths if not path.is_dir()):
            raise InputError(f"{path} is a file. Give a run, a sweep, or a folder of them.")
        self._lock = threading.Lock()
        self._report: tuple[object, Markup] = None, Markup()
        self._runs = {id_of(run): run for run in self._finder.look().runs}

    def page(self, chosen: Sequence[str]) -> Markup:
        title = ", ".join(map(str, self._finder.paths))
        parts = {"sections": self.sections(chosen), "script": Markup(_SCRIPT)}
        return chart.render(
            "tools.dashboard", "page.html", title=title, style=report.STYLE, **parts
        )

    def sections(self, chosen: Sequence[str]) -> Markup:
        """The page's contents, for the runs with these ids, or else for the latest."""
        with self._lock:
            found = self._finder.look()
            self._runs = {id_of(run): run for run in found.runs}
            picked = [run for key, run in self._runs.items() if key in chosen]
            wanted = picked[:_MAX_DRAWN] or _latest(found.runs)
            self._finder.read_more(found, wanted, _READING_SECONDS)
            drawn = [run for run in found.runs if run in wanted]
            detailed = drawn if len(drawn) == 1 else [x for x in drawn if x.state["alive"]]
            return chart.render(
                "tools.dashboard",
                "sections.html",
                runs={id_of(run): run for run in found.runs},
                picked=picked,
                drawn=drawn,
                share_read=min((run.metrics.share_read for run in drawn), default=1),
                details={id_of(x): self._details(x) for x in detailed[:_MAX_DETAILED]},
                name_of=self._name_of,
                is_stuck=details.has_stuck_env,
                problems=found.problems,
                report=self._report_on(dataclasses.replace(found, runs=drawn)) if drawn else "",
                token=self._token,
            )

    def folder(self, run: str) -> RunFolder:
        if (found := self._runs.get(run)) is None or not self._finder.may_read(found.folder.root):
            raise InputError("That run is no longer there. Load the page again.")
        return found.folder

    def media(self, run: str) -> dict[str, Path]:
        """The run's videos and pictures, by name."""
        return {x.name: x for x in details.media(self.folder(run)) if self._finder.may_read(x)}

    def _report_on(self, found: ReportInput) -> Markup:
        """Drawing takes the CPU from the runs, so it is done only after a change."""
        if (version := ([run.version for run in found.runs], found.sweeps)) != self._report[0]:
            self._report = version, report.sections(found, by_seed(found.runs))
        return self._report[1]

    def _name_of(self, run: RunData) -> Path:
        """Without the folder that the page's title names."""
        (first, *others), path = self._finder.paths, run.path
        return path if others or path == first else path.relative_to(first)

    def _details(self, run: RunData) -> details.Details:
        return details.Details.of(run, list(self.media(id_of(run)).values()))


def id_of(run: RunData) -> str:
    return hashlib.sha256(os.fsencode(run.folder.root)).hexdigest()[:12]


def _latest(runs: Sequence[RunData]) -> list[RunData]:
    """Those that are running come first, in a steady order."""
    ended = sorted((x for x in runs if not x.state["alive"]), key=lambda x: -x.changed_at)
    return [*(x for x in runs if x.state["alive"]), *ended][:_DRAWN_UNASKED]
