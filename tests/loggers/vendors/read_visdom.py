import html
import json
import os
import re
from pathlib import Path

from answer import answer, new_run
from visdom import Visdom
from visdom.server.defaults import DEFAULT_ENV_PATH

client = Visdom(
    os.environ["VISDOM_SERVER_URL"],
    port=int(os.environ["VISDOM_PORT"]),
    username=os.environ["VISDOM_USERNAME"],
    password=os.environ["VISDOM_PASSWORD"],
    use_incoming_socket=False,
    raise_exceptions=True,
)


def read(name):
    (environment,) = [one for one in client.get_env_list() if f"_{name}-" in one]
    assert Path(DEFAULT_ENV_PATH, f"{environment}.json").exists(), "the environment was not saved"
    windows = json.loads(client.get_window_data(env=environment))
    run = new_run()
    for window in windows.values():
        for trace in window["content"]["data"] if window["type"] == "plot" else []:
            if trace["type"] == "bar":
                title, step = window["title"].split(" at step ")
                run["histograms"][title] = [int(step), trace["y"]]
            else:
                run["series"][window["title"]] = list(zip(trace["x"], trace["y"], strict=True))
    cells = re.findall("<th>([^<>]*)</th><td>([^<>]*)</td>", windows["parameters"]["content"])
    run["parameters"] = {html.unescape(key): html.unescape(value) for key, value in cells}
    return run | {"status": windows["status"]["content"]}


answer(read)
