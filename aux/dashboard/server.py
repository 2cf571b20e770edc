"""The dashboard, /metrics and /health. Requests read only a summary that the peer has posted, and history.sqlite."""

import errno
import functools
import gzip
import ipaddress
import logging
import socket
import threading
import time

import flask
import msgspec
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST
from waitress.server import create_server

from potluck.aux.dashboard import prometheus
from potluck.aux.metrics_store import MetricsStore, curves
from potluck.peer.errors import UsageError
from potluck.peer.protocol.summary import Summary
from potluck.peer.telemetry.status import STALL_SECONDS

USUAL_PORT = 8787
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"
_CURVES_SECONDS = 2.0
_UNHEALTHY = ("stalled", "diverged")


@functools.cache
def _chart_library() -> bytes:
    from plotly.offline import get_plotlyjs

    return gzip.compress(get_plotlyjs().encode(), compresslevel=6)


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        cause = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"dashboard_host and dashboard_port: cannot listen on {host}:{port or USUAL_PORT}: {cause}"
        ) from None


def _json(value: object, status: int = 200) -> flask.Response:
    return flask.Response(msgspec.json.encode(value), status, mimetype="application/json")


class Dashboard:
    """Serves the last posted summary on threads of its own, so that no request waits for the engine or delays it."""

    def __init__(self, host: str, port: int | None, metrics_store: MetricsStore) -> None:
        self._metrics_store = metrics_store
        self._posted: tuple[Summary, float] | None = None
        self._curves: tuple[int, float, object] = (-1, 0.0, None)
        self._drawing = threading.Lock()
        listener = _listen(host, port)
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        shown = "localhost" if bound.is_unspecified else f"[{address}]" if bound.version == 6 else address
        self.url = f"http://{shown}:{port}/"
        app = self._app()
        if bound.is_loopback:  # or any site in the organiser's browser could read it, under a name of its own
            app.config["TRUSTED_HOSTS"] = ["localhost", shown]
        logging.getLogger("waitress").setLevel(logging.ERROR)
        self._server = create_server(app, sockets=[listener], threads=4, max_request_body_size=2**10)
        threading.Thread(target=self._server.run, name="potluck-dashboard", daemon=True).start()

    def post(self, summary: Summary) -> None:
        self._posted = summary, time.monotonic()

    def _summary(self) -> Summary:
        if self._posted is None:
            flask.abort(_json({"state": "starting"}, 503))
        summary, posted_at = self._posted
        if time.monotonic() - posted_at > STALL_SECONDS:
            return replace(summary, state="stalled", reason="The auxiliary peer has stopped following the run")
        return summary

    def _current_curves(self) -> object:
        with self._drawing:  # once for all viewers
            revision, drawn_at, _ = self._curves
            if revision != self._metrics_store.revision and time.monotonic() - drawn_at > _CURVES_SECONDS:
                self._curves = self._metrics_store.revision, time.monotonic(), curves(self._metrics_store.path)
            return self._curves[2]

    def _app(self) -> flask.Flask:
        app = flask.Flask(__name__)

        def health() -> flask.Response:
            summary = self._summary()
            reason = {"reason": text} if (text := summary.reason or summary.divergence) else {}
            return _json(
                {"state": summary.state, "step": summary.step, **reason}, 503 if summary.state in _UNHEALTHY else 200
            )

        def chart_library() -> flask.Response:
            headers = {"Content-Encoding": "gzip", "Cache-Control": "max-age=86400"}
            return flask.Response(_chart_library(), headers=headers, mimetype="text/javascript")

        for path, view in {
            "/": lambda: app.send_static_file("index.html"),
            "/plotly.js": chart_library,
            "/summary.json": lambda: _json(self._summary()),
            "/curves.json": lambda: _json(self._current_curves()),
            "/metrics": lambda: flask.Response(
                prometheus.exposition(self._summary()), content_type=CONTENT_TYPE_LATEST
            ),
            "/health": health,
        }.items():
            app.add_url_rule(path, path, view)

        @app.after_request
        def guard(response: flask.Response) -> flask.Response:
            response.headers.update({"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"})
            return response

        return app
