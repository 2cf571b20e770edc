"""Enough of the Weights & Biases service, on loopback, for the real client to log rows and resume runs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.refused = {}, set(), []
        self.id_refusal = 409  # which the client retries until its timeout, and 410 not at all
        self.row_refusal = 404, {"error": "run not found"}  # what a deleted run's rows meet
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that was killed

    def delete(self, id):
        self.deleted.add(id)
        del self.runs[id]

    def stream(self, id, request):
        if id not in self.runs:
            return self.row_refusal
        self.runs[id] += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", ()))
        return 200, {"exitcode": None, "limits": {}}

    def graphql(self, query, variables):
        id, project = variables.get("name"), {"id": "p", "name": "p", "entity": {"id": "lab", "name": "lab"}}
        if "upsertBucket" in query:
            if (id := id or variables["id"]) in self.deleted:
                self.refused.append(id)
                message = f"run {id} was previously created and deleted; try a new run id"
                return self.id_refusal, {"errors": [{"message": message}]}
            self.runs.setdefault(id, [])
            data = {"upsertBucket": {"bucket": {"id": id, "name": id, "project": project}}}
        elif "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            data = {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        elif "RunResumeStatus" in query:
            rows = self.runs.get(id, [])
            bucket = {"id": id, "name": id, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": {}}'}
            bucket |= {"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]), "eventsTail": "[]"}
            bucket |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
            data = {"model": project | {"bucket": bucket if id in self.runs else None}}
        elif "run(name: $name)" in query:
            run = {"id": id, "name": id, "state": "running", "config": "{}"}
            data = {"project": {"run": run if id in self.runs else None}}
        else:
            data = {"viewer": {"id": "u", "entity": "lab", "username": "lab", "teams": {"edges": []}}}
        return 200, {"data": data}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.command == "PUT":
            status, reply = 200, {}
        elif self.path.endswith("/file_stream"):
            status, reply = self.server.stream(self.path.split("/")[-2], json.loads(body))
        else:
            request = json.loads(body)
            status, reply = self.server.graphql(request["query"], request.get("variables") or {})
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
