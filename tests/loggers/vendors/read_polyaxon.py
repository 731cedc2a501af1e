"""Reads a run of the server by its name. A folder is pushed to the server first."""

import json
from pathlib import Path

from answer import answer, new_run
from polyaxon.client import ProjectClient, RunClient

OWNER = "default"


def find(name):
    if Path(name).is_absolute():
        client = RunClient.load_offline_run(name, raise_if_not_found=True)
        client.push_offline_run(name)
        return RunClient(OWNER, client.project, client.run_uuid)
    (project,) = ProjectClient(OWNER).list().results
    (found,) = RunClient(OWNER, project.name).list(query=f"name:{name}").results
    return RunClient(OWNER, project.name, found.uuid)


def read(name):
    client = find(name)
    client.refresh_data()
    run = new_run()
    for artifact in client.get_artifacts_lineage(limit=100).results:
        (events,) = client.get_events(artifact.kind, [artifact.name], orient="dict").data
        points = list(zip(events["data"]["step"], events["data"][artifact.kind], strict=True))
        if artifact.kind == "metric":
            run["series"][artifact.name] = points
        else:
            run["histograms"][artifact.name] = [points[-1][0], json.loads(points[-1][1])["values"]]
    return run | {
        "parameters": client.run_data.inputs,
        "status": client.run_data.status,
    }


answer(read)
