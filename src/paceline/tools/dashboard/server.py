"""The dashboard's web server: its routes, and who may use them.

It reaches a run only through its folder, as `status`, `set` and `stop` do, so no run depends on it.
"""

import logging
import secrets
import socket
import threading
import webbrowser
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

import flask
import waitress
from pydantic import Field

from paceline.core import allocator
from paceline.display import console
from paceline.errors import InputError, refusing_os_errors
from paceline.runs import commands, edits
from paceline.runs.folder import RunFolder, StrPath
from paceline.settings.base import Settings
from paceline.settings.text import read_pairs
from paceline.settings.values import Whole
from paceline.tools.dashboard.page import CONTENT_POLICY, Dashboard

_LOOPBACK = "127.0.0.1"
_OWN_HOSTS = _LOOPBACK, "localhost", "::1"
_USUAL_PORT = 8642
_MAX_REQUEST_BYTES = 2**16
_HEADERS = {
    "Content-Security-Policy": CONTENT_POLICY,
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Address(Settings):
    port: Annotated[Whole, Field(le=65_535)] | None


def serve(paths: Sequence[StrPath], port: Any = None, opens_browser: bool = True) -> None:
    """Serve until the process ends."""
    port, token = _Address(port=port).port, secrets.token_urlsafe(24)
    dashboard = Dashboard(paths, token)
    listener = _listen(port)
    allocator.share_one_arena()
    # Or it would warn of any request that waits.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    limits = {"max_request_body_size": _MAX_REQUEST_BYTES, "threads": 3}
    server = waitress.create_server(create_app(dashboard, token), sockets=[listener], **limits)
    address = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={token}"
    console.out.line(f"The dashboard is at {address}\nCtrl-C closes it. The runs go on.")
    if opens_browser:
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    server.run()


def create_app(dashboard: Dashboard, token: str) -> flask.Flask:
    app, request = flask.Flask(__name__, static_folder=None), flask.request

    @app.before_request
    def refuse_strangers() -> flask.Response | None:
        # Another site can have its own name lead to this machine, or send a form to it.
        if urlsplit(f"//{request.host}").hostname not in _OWN_HOSTS:
            return _text(f"Open the dashboard as {_LOOPBACK} or localhost.", 403)
        if request.origin not in (None, f"http://{request.host}"):
            return _text("Only the dashboard's own page may send requests.", 403)
        if not secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
            return _text("Use the whole address that paceline dashboard printed.", 403)
        return None

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(InputError)
    def explain(error: InputError) -> flask.Response:
        return _text(str(error), 400)

    @app.get("/")
    def page() -> flask.Response:
        return _text(dashboard.page(request.args.getlist("run")), kind="html")

    @app.get("/sections")
    def sections() -> flask.Response:
        return _text(dashboard.sections(request.args.getlist("run")), kind="html")

    @app.get("/runs/<run>/media/<name>")
    def media(run: str, name: str) -> flask.Response:
        return flask.send_file(dashboard.media(run).get(name) or flask.abort(404))

    @app.post("/runs/<run>/set")
    def set_setting(run: str) -> flask.Response:
        if not request.form["value"].strip():
            raise InputError("Type the new value.")
        settings = read_pairs([f"{request.form['key']}={request.form['value']}"], "Setting")
        return _text(edits.set(dashboard.folder(run).path, **settings))

    @app.post("/runs/<run>/save")
    def save(run: str) -> flask.Response:
        return _command(dashboard.folder(run), "save", "will save a checkpoint at its next update")

    @app.post("/runs/<run>/stop")
    def stop(run: str) -> flask.Response:
        return _command(dashboard.folder(run), "stop", "will save and stop. --resume continues it")

    return app


def _command(folder: RunFolder, command: commands.Command, outcome: str) -> flask.Response:
    if not commands.send(folder, command):
        raise InputError(f"{folder.path} is not running.")
    return _text(f"{folder.path} {outcome}.")


def _listen(port: int | None) -> socket.socket:
    if port is None:
        try:
            return socket.create_server((_LOOPBACK, _USUAL_PORT))
        except OSError:
            port = 0
    with refusing_os_errors(
        f"listen on port {port}", "Choose another, or --port 0 for a free one."
    ):
        return socket.create_server((_LOOPBACK, port))


def _text(body: str, status: int = 200, kind: str = "plain") -> flask.Response:
    return flask.Response(body.encode(errors="replace"), status, mimetype=f"text/{kind}")
