"""Measures what logging on every iteration adds to a step of the mlp on 2 ranks. See docs/trackers.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LIMIT_PERCENT = 2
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


def time_pairs(tracker: str, pairs: int, port: int) -> list[tuple[float, float]]:
    """Microseconds for a step, without and with logging."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))} | {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_EXPERIMENT_ID": "0",
        "WANDB_MODE": "offline",
        "no_proxy": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--out", folder, "--log", tracker, "--pairs", str(pairs)]
        command = ["lockstep", "launch", "-n", "2", "bench_loggers", *flags]
        finished = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900, check=False)
    if finished.returncode != 0:
        sys.exit(f"{tracker} failed:\n{finished.stderr}")
    return [(float(plain), float(logged)) for plain, logged in map(str.split, finished.stdout.splitlines())]


def median_interval(values: list[float]) -> tuple[float, float]:
    """The order statistics that hold the true median with a confidence of about 95%."""
    ordered = sorted(values)
    margin = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return ordered[margin], ordered[-1 - margin]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench loggers", description=__doc__)
    parser.add_argument("trackers", nargs="*", choices=[*TRACKERS, "none"], help="none measures the noise")
    parser.add_argument("--pairs", type=int, default=60, choices=range(6, 1000), metavar="N")
    arguments = parser.parse_args()
    server = ThreadingHTTPServer(("127.0.0.1", 0), AcceptingServer)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    print(f"{'tracker':<14}{'ms per step':<14}{'with logging':<15}added (median of the pairs, and its 95% interval)")
    over = []
    for tracker in arguments.trackers or TRACKERS:
        pairs = time_pairs(tracker, arguments.pairs, server.server_port)
        added = [100 * (logged / plain - 1) for plain, logged in pairs]
        plain, logged = (statistics.median(times) / 1000 for times in zip(*pairs, strict=True))
        low, high = median_interval(added)
        median = statistics.median(added)
        print(f"{tracker:<14}{plain:<14.3f}{logged:<15.3f}{median:+.2f}% ({low:+.2f} to {high:+.2f})", flush=True)
        if median >= LIMIT_PERCENT:
            over.append(tracker)
    if over:
        sys.exit(f"Logging added {LIMIT_PERCENT}% or more for: {', '.join(over)}")


if __name__ == "__main__":
    main()
