"""Enough of the Hugging Face Hub, on loopback, for the real client to keep files in the one repository lab/run.

The token "owner" may write, and "member" may read. Anyone may read the models and data sets in `public`.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse


class Hub:
    def __init__(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                path = unquote(urlparse(self.path).path)
                hub.requests.append((path, token))
                repo = next((repo for repo in hub.public if f"/{repo}/" in f"{path}/"), None)
                if repo:
                    status, reply, head = hub.answer_in_public(repo, path.partition(repo)[2], self.path, body)
                else:
                    (status, reply), head = hub.answer(self.command, path, token, body), hub.head
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                    status, data = 206, data[int(span[1]) : int(span[2] or len(data)) + 1]
                self.send_response(status)
                self.send_header("Content-Length", len(data))
                self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
                self.send_header("X-Repo-Commit", head)
                if status == 404 and not hub.is_mirror:
                    self.send_header("X-Error-Code", "EntryNotFound" if hub.commits or repo else "RepoNotFound")
                self.end_headers()
                self.wfile.write(data * (self.command != "HEAD"))

            do_GET = do_HEAD = do_POST = do_PUT = answer

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # a client that gave up on a hang
        self.url = f"http://127.0.0.1:{server.server_port}"
        self.reset()
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.commits, self.private, self._blobs = [], None, {}
        self.public, self._versions, self.requests = {}, {}, []
        self.is_mirror = False  # whose 404 does not say what is missing
        self.troubles = []  # what the next attempts to commit meet: a status, or "hang"

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def answer_in_public(self, repo, path, url, body):
        head = hashlib.sha1(repr(self.public[repo]).encode()).hexdigest()
        self._versions[head] = self.public[repo]
        _, kind, revision, name = [*path.split("/", 3), "", "", ""][:4]
        head = revision if revision in self._versions else head
        files = self._versions[head]
        if kind == "resolve":
            return (200, files[name], head) if name in files else (404, {}, head)
        folders = [
            {"type": "directory", "path": folder} for folder in {name.rpartition("/")[0] for name in files} if folder
        ]
        entries = [{"type": "file", "path": name, "size": len(data)} for name, data in files.items()] + folders
        entries = [entry | {"oid": head} for entry in entries]
        if kind == "paths-info":
            return 200, [entry for entry in entries if entry["path"] in parse_qs(body.decode())["paths"]], head
        if kind == "tree":
            below = [entry for entry in entries if entry["path"].startswith(f"{name}/" if name else "")]
            deep = "recursive=true" in url.lower()
            listed = [entry for entry in below if deep or entry["path"].rpartition("/")[0] == name]
            return (200, listed, head) if below else (404, {}, head)
        return (
            200,
            {"id": repo.removeprefix("datasets/"), "sha": head, "siblings": [{"rfilename": n} for n in files]},
            head,
        )

    def answer(self, method, path, token, body):
        if path.startswith("/blobs/"):
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in ("owner", "member"):
            return 401, {"error": "Invalid credentials"}
        if token != "owner" and (method == "POST" or path.endswith("/write")):
            return 403, {"error": "This token cannot write"}
        if path == "/api/repos/create":
            if self.commits:
                return 409, {"url": f"{self.url}/lab/run"}
            self.commits, self.private = [{}], json.loads(body).get("visibility") == "private"
            return 200, {"url": f"{self.url}/lab/run"}
        if not self.commits:
            return 404, {}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            modes = [{"uploadMode": "lfs" if file["size"] > 10_000 else "regular"} for file in files]
            return 200, {
                "files": [file | mode | {"shouldIgnore": False} for file, mode in zip(files, modes, strict=True)]
            }
        if path.endswith("/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{self.url}/blobs/"}}}
            return 200, {"objects": [blob | actions for blob in json.loads(body)["objects"]]}
        if "/commit/" in path:
            return self._commit([json.loads(line) for line in body.splitlines()])
        if "/tree/" in path:
            return 200, []  # asked only for chat templates
        if "/resolve/" in path:
            revision, _, name = path.partition("/resolve/")[2].partition("/")
            files = self.commits[-1 if revision == "main" else int(revision, 16) - 1]
            return (200, files[name]) if name in files else (404, {})
        siblings = [{"rfilename": name} for name in self.commits[-1]]
        return 200, {"id": "lab/run", "sha": self.head, "private": self.private, "siblings": siblings}

    def _commit(self, lines):
        if self.troubles:
            trouble = self.troubles.pop(0)
            time.sleep(60 * (trouble == "hang"))
            return 504 if trouble == "hang" else trouble, {"error": "Not now"}
        if lines[0]["value"].get("parentCommit", self.head) != self.head:
            return 412, {"error": "A commit has happened since"}
        files = dict(self.commits[-1])
        for kind, file in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[file["path"]]
            else:
                files[file["path"]] = (
                    self._blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                )
        self.commits.append(files)
        return 200, {"commitUrl": f"{self.url}/lab/run/commit/{self.head}", "commitOid": self.head}
