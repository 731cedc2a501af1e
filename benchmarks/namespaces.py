"""Two hosts on this machine: network namespaces, joined by a link named `wire`."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# They exist only inside the namespaces, which have no route anywhere else.
ADDRESSES = ["198.18.0.1", "198.18.0.2"]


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


@contextmanager
def linked_hosts(rate: str | None = None) -> Iterator[list[str]]:
    """Gives their names. `rate`, such as "1gbit", limits each direction."""
    names = [f"lockstep-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(f"network namespaces need root and iproute2: {error}") from error
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
            if rate:
                limit_rate(name, rate)
        yield names
