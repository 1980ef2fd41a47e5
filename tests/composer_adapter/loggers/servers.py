"""Stand-ins on loopback for W&B's server and for a server that is down. Each runs in the process of the job."""

import gzip
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(answer):
    """Answer each request with ``answer(path, body)``, which gives a status and JSON values. Return the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_packed = self.headers.get("Content-Encoding") == "gzip"
            status, values = answer(self.path, gzip.decompress(body) if is_packed else body)
            content = json.dumps(values).encode()
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["NO_PROXY"] = "127.0.0.1"
    return f"http://127.0.0.1:{server.server_port}"


class WandBServer:
    """Keeps each run's history in a file. The fields are those that W&B's client asks for.

    The answer for a deleted run is the one that users report in wandb/wandb issues 4897 and 10669: a 409.
    """

    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.status = 200
        """Any other is the answer to every request."""

    def connect(self):
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=serve(self._answer), WANDB_API_KEY="0" * 40)

    def ids(self):
        return [path.stem for path in sorted(self.path.glob("*.history"), key=lambda path: path.stat().st_mtime_ns)]

    def lines(self, run_id):
        return (self.path / f"{run_id}.history").read_text().splitlines()

    def steps(self, key):
        return [[row["_step"] for row in map(json.loads, self.lines(run_id)) if key in row] for run_id in self.ids()]

    def write(self, run_id, lines):
        (self.path / f"{run_id}.history").write_text("".join(f"{line}\n" for line in lines))

    def delete(self, run_id):
        (self.path / f"{run_id}.deleted").touch()

    def _answer(self, path, body):
        if self.status != 200:
            return self.status, {"errors": [{"message": "refused"}]}
        if found := re.fullmatch(r"/files/\w+/\w+/(\w+)/file_stream", path):
            if chunk := json.loads(body).get("files", {}).get("wandb-history.jsonl"):
                self.write(found[1], self.lines(found[1])[: chunk["offset"]] + chunk["content"])
            return 200, {"exitcode": None, "limits": {}}
        if path != "/graphql":
            return 200, {}
        request = json.loads(body)
        run_id = (request.get("variables") or {}).get("name")
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "entity"}}
        if "RunResumeStatus" in request["query"]:
            return 200, {"data": {"model": project | {"bucket": self._resume_status(run_id)}}}
        if "CreateRunFiles" in request["query"]:
            url = f"{os.environ['WANDB_BASE_URL']}/upload"
            files = [{"name": name, "uploadUrl": url} for name in request["variables"]["files"]]
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        if "UpsertBucket" in request["query"]:
            return self._upsert(run_id or request["variables"]["id"], project)
        return 200, {"data": {"viewer": {"id": "1", "entity": "entity", "flags": "{}", "teams": {"edges": []}}}}

    def _resume_status(self, run_id):
        if run_id not in self.ids():
            return None
        lines = self.lines(run_id)
        counts = {"historyLineCount": len(lines), "logLineCount": 0, "eventsLineCount": 0}
        tails = {
            "historyTail": json.dumps(lines[-1:]),
            "eventsTail": "[]",
            "summaryMetrics": "".join(lines[-1:]) or "{}",
        }
        return {"id": run_id, "name": run_id, "config": "{}", "wandbConfig": '{"t": {}}', **counts, **tails}

    def _upsert(self, run_id, project):
        if (self.path / f"{run_id}.deleted").exists():
            message = f"run {run_id} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": message, "path": ["upsertBucket"]}], "data": {"upsertBucket": None}}
        if is_new := run_id not in self.ids():
            self.write(run_id, [])
        bucket = {"id": run_id, "name": run_id, "project": project, "historyLineCount": len(self.lines(run_id))}
        return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": is_new}}}
