"""Measures what logging on every iteration adds to a step of the mlp on 2 ranks. See docs/performance.md."""

import argparse
import json
import os
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from turns import HEADING, LIMIT_PERCENT, report_added_time

TRACKERS = ["tensorboard", "mlflow", "wandb", "jsonl"]


class AcceptingServer(BaseHTTPRequestHandler):
    """Stands in for MLflow's server, whose own work would be on another machine."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        reply = json.dumps({"run": {"info": {"run_id": "1", "experiment_id": "0"}}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


def report(tracker: str, pairs: int, port: int) -> float:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))} | {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_EXPERIMENT_ID": "0",
        "WANDB_MODE": "offline",
        "no_proxy": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--out", folder, "--log", tracker, "--pairs", str(pairs)]
        return report_added_time(tracker, ["bench_loggers", *flags], variables)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench loggers", description=__doc__)
    parser.add_argument("trackers", nargs="*", help=f"any of {', '.join(TRACKERS)}; none measures the noise")
    parser.add_argument("--pairs", type=int, default=60, choices=range(6, 1000), metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.trackers) - {*TRACKERS, "none"}:
        parser.error(f"there is no tracker {min(unknown)!r}. Choose from {', '.join(TRACKERS)} and none")
    server = ThreadingHTTPServer(("127.0.0.1", 0), AcceptingServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    print(HEADING)
    added = {name: report(name, arguments.pairs, server.server_port) for name in arguments.trackers or TRACKERS}
    over = [name for name, percent in added.items() if percent >= LIMIT_PERCENT]
    if over:
        sys.exit(f"Logging added {LIMIT_PERCENT}% or more for: {', '.join(over)}")


if __name__ == "__main__":
    main()
