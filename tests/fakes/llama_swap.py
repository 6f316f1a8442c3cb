"""Stands in for llama-swap from its v234 on, by the routes in its internal/server/server.go."""

import contextlib
import http.server
import json
import threading
import urllib.request
from urllib.parse import parse_qs, unquote, urlsplit

DISPATCHED = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/completion", "/infill", "/props")
"""These reach the model that the body or the query names. All other routes of a model are under /upstream/NAME."""


@contextlib.contextmanager
def llama_swap(models):
    """Gives the URL of a proxy for `models`, which has each model's own URL by its name."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            url = urlsplit(self.path)
            if url.path == "/health":
                return self.answer(200, b"OK")
            if url.path == "/running":
                return self.answer(200, b'{"running": []}')
            if url.path == "/v1/models":
                return self.answer(200, json.dumps({"data": [{"id": name} for name in models]}).encode())
            named = json.loads(body).get("model") if body else parse_qs(url.query).get("model", [None])[0]
            for name, target in models.items():
                if unquote(url.path).startswith(f"/upstream/{name}/"):
                    return self.relay(target + unquote(self.path).removeprefix(f"/upstream/{name}"), body)
                if url.path in DISPATCHED and named == name:
                    return self.relay(target + self.path, body)
            return self.answer(404, b"model not found")

        do_POST = do_GET

        def relay(self, url, body):
            with urllib.request.urlopen(url, body) as reply:
                self.answer(200, reply.read(), reply.headers["Content-Type"])

        def answer(self, status, data, kind="application/json"):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()
