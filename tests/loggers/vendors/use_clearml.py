"""Imports an offline folder to the server, or checks a file of Lockstep's requests against the client's schemas."""

import importlib
import json
from pathlib import Path

from answer import answer
from clearml import Task
from clearml.utilities.check_updates import CheckPackageUpdates

CheckPackageUpdates._package_version_checked = True  # There is no setting for it.

EVENT_CLASSES = {"training_stats_scalar": "MetricsScalarEvent", "plot": "MetricsPlotEvent"}


def check(action, body):
    service, verb = action.split(".")
    module = importlib.import_module(f"clearml.backend_api.services.v2_23.{service}")
    if action == "events.add_batch":
        kind = getattr(module, EVENT_CLASSES[body.pop("type")])
    else:
        kind = getattr(module, verb.title().replace("_", "") + "Request")
    assert set(body) <= set(kind._get_data_props()), (action, body)
    kind(**body).validate()


def use(path):
    if Path(path).is_dir():
        return Task.import_offline_session(path)
    requests = json.loads(Path(path).read_text())
    for action, body in requests:
        check(action, body)
    return len(requests)


answer(use)
