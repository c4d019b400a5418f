"""Records on their way to the collector: msgpack over ZMQ. Sending never blocks, and may lose some."""

import secrets
from contextlib import suppress
from typing import NamedTuple, Self

import msgpack
import zmq

from hogwild.metrics.logs import Record

VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20


class Address(NamedTuple):
    endpoint: str
    token: str

    @classmethod
    def new(cls) -> Self:
        # An abstract socket leaves no file behind, has no long path, and cannot be displaced by a
        # second bind. Any local user can connect to it, hence the token.
        return cls(f"ipc://@hogwild-{secrets.token_hex(8)}", secrets.token_hex(16))


def encode(record: Record, token: str) -> bytes:
    return bytes(msgpack.packb([VERSION, token, record]))


def decode(message: bytes, token: str) -> Record | None:
    """None for anything that is not a record of this run."""
    with suppress(ValueError, TypeError, msgpack.UnpackException):
        version, sender, record = msgpack.unpackb(message)
        if version == VERSION and sender == token and isinstance(record, dict):
            return record
    return None


class _Socket:
    def __init__(self, kind: int, address: Address) -> None:
        self._context, self._token = zmq.Context(), address.token
        self.socket = self._context.socket(kind)
        self.socket.linger = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._context.destroy()


class Sender(_Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(zmq.PUSH, address)
        self.socket.connect(address.endpoint)

    def send(self, record: Record) -> None:
        # The collector reads what it missed from the sender's log. That includes what JSON can spell and
        # msgpack cannot: a path that is not UTF-8, or an integer of over 64 bits.
        with suppress(zmq.Again, UnicodeEncodeError, OverflowError):
            self.socket.send(encode(record, self._token), zmq.NOBLOCK)


class Receiver(_Socket):
    def __init__(self, address: Address) -> None:
        super().__init__(zmq.PULL, address)
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.socket.bind(address.endpoint)

    def receive(self) -> Record | None:
        with suppress(zmq.Again):
            return decode(self.socket.recv(zmq.NOBLOCK), self._token)
        return None
