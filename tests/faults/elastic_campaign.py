"""Kills, freezes, dismisses and adds the nodes of one elastic job in exact mode, on hosts that are network namespaces.

It holds if the job ends with the bits of one undisturbed rank.
"""

import random
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

from elastic import NODE_TIMEOUT, ElasticJob, kill, send_to_node, undisturbed
from jobs import wait_until
from namespaces import ADDRESSES, inside, linked_hosts

HOSTS = 4
EXACT = ["--exact", 1]
LOSS_KNOWN = r"lockstep: node \d+ (has gone|has been silent|is leaving)"


def disturb(job, hosts, events, chance):
    """Returns the nodes that are left, and the seconds from each loss being known until the ranks trained again."""
    running, frozen, costs = {}, {}, []

    def arrive(host):
        if host in frozen:
            running[host] = frozen.pop(host)
            send_to_node(running[host], signal.SIGCONT)
        else:
            flags = ["--shard", "parameters"]
            running[host] = job.start(str(host), *flags, ranks=chance.choice([1, 1, 2]), host=inside(hosts[host]))

    job.start_first("0", "--shard", "parameters", host=inside(hosts[0]))
    for host in range(1, HOSTS):
        arrive(host)
    job.await_training(HOSTS)
    is_settled = True
    for number in range(events):
        time.sleep(chance.uniform(0, 1.5))
        absent = [host for host in range(1, HOSTS) if host not in running]
        seen = len(job.first.output)
        if not running or (absent and chance.random() < 0.5):
            host = chance.choice(absent)
            event = "thaws" if host in frozen else "arrives"
            arrive(host)
        else:
            host = chance.choice(list(running))
            event = chance.choice(["is killed", "is killed", "freezes", "freezes", "is told to leave"])
            node = running.pop(host)
            if event == "is killed":
                kill(node)
            elif event == "freezes":
                send_to_node(node, signal.SIGSTOP)
                frozen[host] = node
            else:
                node.process.send_signal(signal.SIGTERM)
        print(f"{number:>4} host {host} {event}", flush=True)
        was_settled, is_settled = is_settled, number == events - 1 or chance.random() < 0.7
        if not is_settled:
            continue  # The next event strikes while the job is still dealing with this one.
        if not was_settled:
            time.sleep(NODE_TIMEOUT + 1)  # Until the job has noticed them all.
        is_timed = was_settled and host not in running
        if is_timed:
            wait_until(lambda seen=seen: re.search(LOSS_KNOWN, job.first.output[seen:]), lambda: job.first.output)
        known = time.monotonic()
        job.await_training(1 + len(running))
        if is_timed:
            costs.append(time.monotonic() - known)
    return running.values(), costs


def run_elastic_campaign(events, seed):
    """Raises unless it holds."""
    with tempfile.TemporaryDirectory() as scratch, linked_hosts(count=HOSTS) as hosts:
        expected = undisturbed(Path(scratch), *EXACT)
        with ElasticJob(Path(scratch), ADDRESSES[0], ["--nnodes", f"1:{HOSTS}"], EXACT) as job:
            left, costs = disturb(job, hosts, events, random.Random(seed))
            assert job.finish(*left) == expected, f"the job ended with other bits:\n{job.first.output}"
    print(f"After {events} events and {len(job.starts)} starts, the elastic job has the bits of one undisturbed rank")
    if costs:
        print(f"{len(costs)} losses cost {statistics.median(costs):.1f} s ({min(costs):.1f} to {max(costs):.1f})")
