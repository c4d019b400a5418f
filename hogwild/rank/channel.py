"""The socket between the launcher and one of its processes: msgpack messages, with descriptors."""

import array
import errno
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import msgpack

Message = dict[str, Any]
_FDS_PER_CALL = 250  # The kernel takes 253.
_NOTHING = msgpack.packb(None)
_SEND_TIMEOUT = struct.pack("ll", 30, 0)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(True)
        self._unpacker = msgpack.Unpacker(unicode_errors="surrogateescape")
        self._fds: list[int] = []

    @classmethod
    def pair(cls) -> tuple[Self, socket.socket]:
        """The launcher's end, on which no send waits for ever, and the socket for the other."""
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        return cls(ours), theirs

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()
        while self._fds:  # Read ahead, for messages that have not been taken yet.
            os.close(self._fds.pop())

    def send(self, kind: str, fds: Sequence[int] = (), **fields: Any) -> None:
        """Sending to the dead is no error: a death is learnt from the exit status."""
        message = msgpack.packb({"kind": kind, "fds": len(fds), **fields}, unicode_errors="surrogateescape")
        with suppress(ConnectionError, BlockingIOError):
            for start in range(0, len(fds), _FDS_PER_CALL):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds[start:][:_FDS_PER_CALL])
                self.socket.sendmsg([_NOTHING], [rights], socket.MSG_NOSIGNAL)
            self.socket.sendall(message, socket.MSG_NOSIGNAL)

    def nudge(self) -> None:
        """Wakes the other side, and never waits."""
        with suppress(ConnectionError, BlockingIOError):
            self.socket.send(_NOTHING, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def poll(self) -> Message | None:
        """The next message, if one has come. Raises EOFError once the other side has gone."""
        try:
            return self.receive(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None

    def receive(self, flags: int = 0) -> Message:
        """Waits for a message. A child needs no deadline for that, since it dies with the launcher."""
        while (message := next(filter(None, self._unpacker), None)) is None:
            self._read(flags)
        count = message["fds"]
        message["fds"], self._fds = self._fds[:count], self._fds[count:]
        return dict(message)

    def _read(self, flags: int) -> None:
        room = socket.CMSG_SPACE(4 * _FDS_PER_CALL)
        try:
            data, extras, status, _ = self.socket.recvmsg(1 << 16, room, flags | socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            raise EOFError from None
        if status & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, "Too many open files to receive the shared tensors. Raise ulimit -n")
        if not data:
            raise EOFError
        for _, _, rights in extras:
            self._fds += array.array("i", rights)
        self._unpacker.feed(data)
