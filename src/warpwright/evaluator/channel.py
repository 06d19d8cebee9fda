"""Length-prefixed messages between the judge and a sandboxed process: pickles go in, and only JSON comes out."""

import json
import pickle
import socket
import struct
from typing import Any

HEADER = struct.Struct("<4sQ")
MAGIC = b"warp"


def frame(payload: bytes) -> bytes:
    return HEADER.pack(MAGIC, len(payload)) + payload


class Channel:
    """The sandboxed end. The judge's end is `processes.Child`."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._encode = json.JSONEncoder().encode

    def receive(self) -> tuple[Any, list[int]]:
        """The next request, and the file descriptors that came with it."""
        header, descriptors, _, _ = socket.recv_fds(self._socket, HEADER.size, 1)
        if not header:
            raise EOFError
        payload = bytearray()
        size = HEADER.unpack(header)[1]
        while len(payload) < size:
            chunk = self._socket.recv(size - len(payload))
            if not chunk:
                raise EOFError
            payload += chunk
        return pickle.loads(payload), descriptors

    def send(self, reply: dict[str, Any]) -> None:
        self._socket.sendall(frame(self._encode(reply).encode()))
