"""Hosts on this machine: network namespaces, each joined to the others by a link named `wire`."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# They exist only inside the namespaces, which have no route anywhere else.
ADDRESSES = [f"198.18.0.{number}" for number in range(1, 9)]


class NoNamespacesError(Exception):
    pass


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


def inside(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]


def limit_rate(host: str, rate: str) -> None:
    limit = ["tbf", "rate", rate, "burst", "128kb", "latency", "50ms"]
    try:
        ip("netns", "exec", host, "tc", "qdisc", "add", "dev", "wire", "root", *limit)
    except subprocess.CalledProcessError as error:
        raise NoNamespacesError(f"limiting a link's rate needs tc and the kernel's tbf: {error.stderr}") from error


def connect(hosts: list[str]) -> None:
    """Two hosts need only a cable. More need a bridge, which the first one has."""
    if len(hosts) == 2:
        ip("-n", hosts[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts[1])
        return
    ip("-n", hosts[0], "link", "add", "wire", "type", "bridge")
    for number, host in enumerate(hosts[1:]):
        ip("-n", hosts[0], "link", "add", f"port{number}", "type", "veth", "peer", "name", "wire", "netns", host)
        ip("-n", hosts[0], "link", "set", f"port{number}", "master", "wire", "up")


@contextmanager
def linked_hosts(rate: str | None = None, count: int = 2) -> Iterator[list[str]]:
    """Gives their names. `rate`, such as "1gbit", limits each direction."""
    names = [f"lockstep-{uuid.uuid4().hex[:8]}" for _ in range(count)]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(f"network namespaces need root and iproute2: {error}") from error
        connect(names)
        for name, address in zip(names, ADDRESSES[:count], strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
            if rate:
                limit_rate(name, rate)
        yield names
