"""Every Python process of the test's Ray cluster refuses, and records, any address other than loopback."""

import os
import sys


def _audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1"):
        with open(os.environ["RAY_TEST_REFUSED"], "a") as log:
            print(event, host, sys.argv[0], file=log)
        raise PermissionError(f"{host} is not loopback")


if "RAY_TEST_REFUSED" in os.environ:
    sys.addaudithook(_audit)
