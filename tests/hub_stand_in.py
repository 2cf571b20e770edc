"""Enough of the Hugging Face Hub for the real client to keep one small file in one private repository."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


@contextlib.contextmanager
def hub(tokens):
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply, name = 200, {"id": "lab/run", "private": True}, self.path.rpartition("/")[2]
            if self.headers.get("Authorization", "").removeprefix("Bearer ") not in tokens:
                status, reply = 401, {"error": "no"}
            elif self.path == "/api/repos/create":
                assert json.loads(body).get("private") or json.loads(body).get("visibility") == "private"
                reply = {"url": f"{url}/lab/run"}
            elif "/preupload/" in self.path:
                reply = {
                    "files": [{**f, "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]]
                }
            elif "/commit/" in self.path:
                added = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                files.update({file["path"]: base64.b64decode(file["content"]) for file in added})
                reply = {"commitUrl": f"{url}/lab/run/commit/{COMMIT}", "commitOid": COMMIT}
            data = files[name] if status == 200 and "/resolve/" in self.path else json.dumps(reply).encode()
            self.send_response(status)
            for header in (("Content-Length", len(data)), ("ETag", '"1"'), ("X-Repo-Commit", COMMIT)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield url
        server.shutdown()
