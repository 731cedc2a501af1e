"""Keeps the vendors' Python code on loopback, in case it has a way of calling home that no setting turns off."""

import sys


def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"the tests allow only loopback, not {host!r}")


sys.addaudithook(refuse_other_hosts)
