"""The collector: it merges what the other processes send, and what they logged but could not send."""

import time
from collections.abc import Sequence
from pathlib import Path

import zmq

from hogwild.metrics.logs import Record
from hogwild.metrics.merge import Listener, Merger
from hogwild.metrics.wire import Address, Receiver
from hogwild.rank.channel import Channel

_CATCH_UP_S = 2.0


def serve(
    run_dir: Path, address: Address, listeners: Sequence[Listener], tensorboard: bool, channel: Channel
) -> None:
    """Whatever it sends the launcher is also its sign of life."""

    def forward(record: Record) -> None:
        channel.send("record", record=record)

    with Receiver(address) as receiver, Merger(run_dir, [forward, *listeners], tensorboard) as merger:
        poller = zmq.Poller()
        poller.register(receiver.socket, zmq.POLLIN)
        poller.register(channel.fileno(), zmq.POLLIN)
        catch_up_at = 0.0
        while channel.poll() is None:  # The only order is to finish.
            if time.monotonic() >= catch_up_at:
                merger.catch_up()
                catch_up_at = time.monotonic() + _CATCH_UP_S
            if (record := receiver.receive()) is not None:
                merger.offer(record)
            elif not poller.poll(500):
                channel.send("alive")
        merger.catch_up()
