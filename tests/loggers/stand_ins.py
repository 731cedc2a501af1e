"""Servers on loopback that stand in for those that cannot be installed, and enforce their known rules."""

import base64
import gzip
import json
import re
import threading
import time
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "0123456789abcdef0123456789abcdef0secret0"


def basic(user):
    return "Basic " + base64.b64encode(f"{user}:{SECRET}".encode()).decode()


class StandIn:
    """`respond(path, headers, body)` gives a status and a JSON value or bytes, and perhaps headers."""

    def __init__(self, tls=None):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1

            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.headers.get("Content-Encoding") == "gzip":
                    body = gzip.decompress(body)
                status, value, *headers = stand_in.respond(self.path, self.headers, body)
                reply = value if isinstance(value, bytes) else json.dumps(value).encode()
                self.send_response(status)
                for name, text in [("Content-Type", "application/json"), ("Content-Length", len(reply)), *headers]:
                    self.send_header(name, str(text))
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_PATCH = do_POST = do_PUT = handle_any

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()


def new_run():
    return {"series": defaultdict(list), "histograms": {}, "parameters": {}, "status": None}


class Wandb(StandIn):
    def __init__(self):
        super().__init__()
        self.runs = defaultdict(lambda: {"rows": [], "summary": "{}", "config": "{}", "exitcode": None})

    def respond(self, path, headers, body):
        if path.startswith("/upload/"):
            return 200, {}
        if headers.get("Authorization") != basic("api"):
            return 401, {"errors": [{"message": "user is not logged in"}]}
        if path == "/graphql":
            request = json.loads(body)
            return 200, {"data": self.query(request["query"], request.get("variables") or {})}
        if not (match := re.fullmatch("/files/team/[^/]+/([^/]+)/file_stream", path)):
            return 404, {}
        request, run = json.loads(body), self.runs[match[1]]
        files = request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            if history["offset"] > len(run["rows"]):
                return 400, {"error": "a gap in the history"}
            run["rows"][history["offset"] : history["offset"] + len(history["content"])] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        if request.get("complete"):
            run["exitcode"] = request["exitcode"]
        return 200, {"exitcode": None, "limits": {}}

    def query(self, text, variables):
        if "upsertBucket" in text:
            if re.search(r"[/\\#?%:]", variables.get("project") or ""):
                return None
            name = variables.get("name") or variables["id"]
            run = self.runs[name]
            run.update({key: value for key, value in variables.items() if value is not None})
            project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": "team"}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "historyLineCount" in text:
            run = self.runs.get(variables["name"])
            state = run and {
                "historyLineCount": len(run["rows"]),
                "config": run["config"],
                "summaryMetrics": run["summary"],
            }
            return {"model": {"bucket": state}}
        if "createRunFiles" in text:
            files = [{"name": name, "uploadUrl": f"{self.address}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user"}, "serverInfo": {"features": []}}

    def read(self, name):
        (found,) = [run for run in self.runs.values() if run.get("displayName") == name]
        run, rows = new_run(), [json.loads(row) for row in found["rows"]]
        assert [row["_step"] for row in rows] == list(range(len(rows)))
        for row in rows:
            for key, value in row.items():
                if isinstance(value, dict):
                    assert len(value["bins"]) == len(value["values"]) + 1
                    run["histograms"][key] = [row["global_step"], value["values"]]
                elif not key.startswith("_") and key != "global_step":
                    run["series"][key].append([row["global_step"], value])
        config = {key: entry["value"] for key, entry in json.loads(found["config"]).items()}
        metrics = config.pop("_wandb")["m"]
        axes = {metric["1"]: metrics[metric["5"] - 1]["1"] for metric in metrics if "5" in metric}
        last = json.loads(found["summary"])
        return run | {"parameters": config, "status": found["exitcode"], "axes": axes, "last": last}


class ClearMl(StandIn):
    def __init__(self):
        super().__init__()
        self.projects, self.tasks, self.events, self.requests_of_lockstep = {}, {}, {}, []
        self.renew_token()

    def renew_token(self):
        claims = {"exp": int(time.time()) + 10**6, "api_version": "2.23", "server_version": "2.3.0"}
        parts = [{"alg": "HS256", "typ": "JWT"}, claims | {"identity": {"user": "u"}}, uuid.uuid4().hex]
        self.token = ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().strip("=") for part in parts)

    def respond(self, path, headers, body):
        action = path.split("?")[0].rsplit("/", 1)[-1]
        allowed = [f"Bearer {self.token}", *([basic("key")] if action == "auth.login" else [])]
        if headers.get("Authorization") not in allowed:
            return 401, {"meta": {"result_code": 401, "result_msg": "Unauthorized"}, "data": {}}
        is_lines = headers.get("Content-Type") == "application/json-lines"
        requests = [json.loads(line) for line in body.splitlines()] if is_lines else [json.loads(body or "{}")]
        if headers.get("User-Agent", "").startswith("lockstep"):
            self.requests_of_lockstep += [(action, request) for request in requests]
        data = self.add_events(requests) if action == "events.add_batch" else self.act(action, requests[0])
        status = 400 if data is None else 200
        endpoint = {"name": action, "requested_version": "2.23", "actual_version": "2.23"}
        meta = {"id": "1", "trx": "1", "endpoint": endpoint, "result_subcode": 0, "result_msg": "", "error_stack": ""}
        return status, {"meta": meta | {"result_code": status}, "data": data or {}}

    def add_events(self, events):
        good = [event for event in events if event["task"] in self.tasks]
        for event in good:
            self.events[event["task"], event["metric"], event["variant"], event["iter"]] = event
        return {"added": len(good), "errors": len(events) - len(good), "errors_info": {}}

    def act(self, action, request):
        service, verb = action.split(".")
        table = self.projects if service == "projects" else self.tasks
        if action == "auth.login":
            return {"token": self.token}
        if verb == "create":
            if len(request["name"]) < 3:
                return None
            new = uuid.uuid4().hex
            table[new] = request | {"id": new, "status": "created", "execution": {"artifacts": []}}
            return {"id": new}
        if verb == "get_all":
            found = [one for one in table.values() if re.search(request.get("name") or "", one["name"])]
            return {service: [one for one in found if one["id"] in request.get("id", [one["id"]])]}
        if verb == "get_by_id":
            return {service[:-1]: table[request[service[:-1]]]}
        if service != "tasks":
            return {}
        if not (task := self.tasks.get(request["task"])):
            return None
        if verb == "edit":
            task.update({key: request[key] for key in ("hyperparams", "tags") if key in request})
        elif verb == "edit_hyper_params":
            if not request.get("force") or not all(isinstance(one["value"], str) for one in request["hyperparams"]):
                return None
            for one in request["hyperparams"]:
                task.setdefault("hyperparams", {}).setdefault(one["section"], {})[one["name"]] = one
        elif verb in ("started", "completed", "failed", "stopped"):
            task["status"] = "in_progress" if verb == "started" else verb
        return {"updated": 1, "fields": {}}

    def read(self, name):
        (task,) = [task for task in self.tasks.values() if task["name"] == name]
        run = new_run()
        for (owner, title, series, step), event in sorted(self.events.items()):
            if owner == task["id"] and event["type"] == "plot":
                run["histograms"][f"{title}, {series}"] = [step, json.loads(event["plot_str"])["data"][0]["y"]]
            elif owner == task["id"]:
                run["series"][f"{title}, {series}"].append([step, event["value"]])
        parameters = {key: one["value"] for key, one in task["hyperparams"]["General"].items()}
        return run | {"parameters": parameters, "status": (task.get("tags") or [task["status"]])[0]}
