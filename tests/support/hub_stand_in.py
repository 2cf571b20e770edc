"""Enough of the Hugging Face Hub, on loopback, for the real client to keep files in the one repository lab/run.

The token "owner" may write, and "member" may read. Anyone may read the models and data sets in `public`.
As on the Hub, a large file counts against the quota from its transfer until it is deleted, whatever commits hold it.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"
_PAGE = 4


def sha256(data):
    return hashlib.sha256(data).hexdigest()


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
                headers = {"RateLimit": '"api";r=499;t=200'}
                if fault := hub.fault_at(path):
                    (status, reply), head = (fault[0], {"error": fault[1]}), hub.head
                    headers |= dict(*fault[2:])
                elif repo:
                    status, reply, head = hub.answer_in_public(repo, path.partition(repo)[2], self.path, body)
                else:
                    status, reply = hub.answer(self.command, self.path, token, body)
                    head = next(iter(re.findall(r"/resolve/([0-9a-f]{40})/", path)), hub.head)
                    if isinstance(reply, list):
                        page = int(parse_qs(urlparse(self.path).query).get("page", [0])[0])
                        if len(reply) > (page + 1) * _PAGE:
                            headers["Link"] = f'<{hub.url}{path}?page={page + 1}>; rel="next"'
                        reply = reply[page * _PAGE :][:_PAGE]
                if isinstance(reply, dict) and "error" in reply:
                    headers["X-Error-Message"] = reply["error"]
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                    status, data = 206, data[int(span[1]) : int(span[2] or len(data)) + 1]
                self.send_response(status)
                self.send_header("Content-Length", len(data))
                self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
                self.send_header("X-Repo-Commit", head)
                if status == 404 and not hub.is_mirror:
                    headers.setdefault("X-Error-Code", "EntryNotFound" if hub.commits or repo else "RepoNotFound")
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data * (self.command != "HEAD"))

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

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
        # For a part of a path, what the next requests meet: None, (status, message[, headers]), or a function to call.
        self.faults = {}
        self.gated, self.quota, self.peak = False, float("inf"), 0
        self.most_in_git = 10_000  # on the Hub, 10 MB
        self.refs = {}  # other than main
        self._aside = {}  # the parent and the files of each commit that is not on main
        self._messages, self._deleted = {}, set()

    def _is_large(self, name, size):
        return size > self.most_in_git or name.endswith((".zip", ".safetensors"))

    def fault_at(self, path):
        fault = next((queue.pop(0) for part, queue in self.faults.items() if part in path and queue), None)
        return fault() if callable(fault) else fault

    @property
    def stored(self):
        """The large files by SHA-256, with those that a test has put in `commits` itself."""
        files = (file for commit in self.commits for file in commit.items())
        known = {sha256(data): data for name, data in files if self._is_large(name, len(data))} | self._blobs
        return {oid: data for oid, data in known.items() if oid not in self._deleted}

    @property
    def used(self):
        return sum(map(len, self.stored.values()))

    def _id_of(self, revision):
        names = (revision, f"refs/heads/{revision}", f"refs/tags/{revision}")
        return self.head if revision == "main" else next((self.refs[n] for n in names if n in self.refs), revision)

    def _files_at(self, revision):
        id = self._id_of(revision)
        return self._aside[id][1] if id in self._aside else self.commits[int(id, 16) - 1]

    def _log(self, revision):
        id = self._id_of(revision)
        if id in self._aside:
            return [id, *self._log(self._aside[id][0])]
        return [f"{number:040x}" for number in range(int(id, 16), 0, -1)]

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

    def answer(self, method, url, token, body):
        path, query = urlparse(url).path, parse_qs(urlparse(url).query)
        if path.startswith("/blobs/"):
            self._blobs[sha256(body)] = body
            self._deleted.discard(sha256(body))
            self.peak = max(self.peak, self.used)
            return 200, {}
        if token not in ("owner", "member"):
            return 401, {"error": "Invalid credentials"}
        if token != "owner" and (method == "POST" or path.endswith(("/write", "/lfs-files"))):
            return 403, {"error": "This token cannot write"}
        if path == "/api/repos/create":
            if self.commits:
                return 409, {"url": f"{self.url}/lab/run"}
            self.commits, self.private = [{}], json.loads(body).get("visibility") == "private"
            return 200, {"url": f"{self.url}/lab/run"}
        if not self.commits:
            return 404, {}
        if "/resolve/" in path:
            revision, _, name = path.partition("/resolve/")[2].partition("/")
            data = self._files_at(unquote(revision)).get(unquote(name))
            return (404, {"error": "Entry not found"}) if data is None or sha256(data) in self._deleted else (200, data)
        if path.endswith("/objects/batch"):
            return self._admit(json.loads(body)["objects"])
        kind, revision, below = map(unquote, [*path.split("/", 7)[5:], "", "", ""][:3])
        if kind == "commit":
            return self._commit([json.loads(line) for line in body.splitlines()], revision, "create_pr" in query)
        if method == "POST" and kind in ("preupload", "lfs-files", "tag", "branch"):
            return 200, self._change(kind, revision, json.loads(body))
        if method == "DELETE":
            return 200, {"was": self.refs.pop(f"refs/{'tags' if kind == 'tag' else 'heads'}/{revision}")}
        return 200, self._describe(kind, revision or "main", below, query)

    def _admit(self, blobs):
        stored = self.stored
        if self.used + sum(blob["size"] for blob in blobs if blob["oid"] not in stored) > self.quota:
            return 403, {"error": FULL}
        actions = {"actions": {"upload": {"href": f"{self.url}/blobs/"}}}
        return 200, {"objects": [blob if blob["oid"] in stored else blob | actions for blob in blobs]}

    def _change(self, kind, name, request):
        if kind == "preupload":
            modes = {
                file["path"]: "lfs" if self._is_large(file["path"], file["size"]) else "regular"
                for file in request["files"]
            }
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if kind == "tag":
            self.refs[f"refs/tags/{request['tag']}"] = self._id_of(name)
        elif kind == "branch":
            self.refs[f"refs/heads/{name}"] = self._id_of(request.get("startingPoint", "main"))
        else:
            assert not request["deletions"]["rewriteHistory"], "that would change the ids of commits"
            self._deleted.update(request["deletions"]["sha"])
        return {}

    def _describe(self, kind, revision, below, query):
        date = "2025-01-01T00:00:00.000Z"
        if kind == "lfs-files":  # `oid` is that of the pointer in git
            return [
                {"fileOid": oid, "oid": oid[:40], "filename": "", "pushedAt": date, "size": len(data)}
                for oid, data in self.stored.items()
            ]
        if kind == "refs":
            refs = {"refs/heads/main": self.head, **self.refs}
            groups = {"branches": "heads", "tags": "tags", "converts": "convert"}
            groups |= {"pullRequests": "pr"} if "include_prs" in query else {}
            listed = [{"name": ref.split("/")[-1], "ref": ref, "targetCommit": id} for ref, id in refs.items()]
            return {key: [ref for ref in listed if f"/{part}/" in ref["ref"]] for key, part in groups.items()}
        if kind == "commits":
            untitled = {"authors": [], "date": date, "title": "", "message": ""}
            return [untitled | {"id": id} | self._messages.get(id, {}) for id in self._log(revision)]
        if kind == "tree":
            return [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                | (
                    {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}}
                    if self._is_large(name, len(data))
                    else {}
                )
                for name, data in self._files_at(revision).items()
                if name.startswith(below)
            ]
        revision = revision if kind == "revision" else "main"
        siblings = [{"rfilename": name} for name in self._files_at(revision)]
        access = {"private": self.private, "gated": self.gated}
        return {"id": "lab/run", "sha": self._id_of(revision), "siblings": siblings, **access}

    def _commit(self, lines, revision, as_pull_request):
        if self.troubles:
            trouble = self.troubles.pop(0)
            time.sleep(60 * (trouble == "hang"))
            return 504 if trouble == "hang" else trouble, {"error": "Not now"}
        header, parent = lines[0]["value"], self._id_of(revision)
        if header.get("parentCommit", parent) != parent:
            return 412, {"error": "A commit has happened since"}
        files, stored = dict(self._files_at(parent)), self.stored
        for kind, file in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind == "lfsFile" and file["oid"] not in stored:
                return 400, {"error": "An LFS pointer pointed to a file that does not exist"}
            else:
                files[file["path"]] = stored[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
        if revision == "main" and not as_pull_request:
            self.commits.append(files)
            id = self.head
        else:
            id = f"a{len(self._aside):039x}"
            self._aside[id] = parent, files
            self.refs[f"refs/pr/{len(self._aside)}" if as_pull_request else f"refs/heads/{revision}"] = id
        self._messages[id] = {"title": header["summary"], "message": header.get("description", "")}
        discussion = {"pullRequestUrl": f"{self.url}/lab/run/discussions/{len(self._aside)}"} if as_pull_request else {}
        return 200, {"commitUrl": f"{self.url}/lab/run/commit/{id}", "commitOid": id, **discussion}
