"""A forked process, from its birth to its exit: it takes its seat, unpacks the run, and plays its role."""

import atexit
import faulthandler
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch
from threadpoolctl import threadpool_limits

from hogwild.cluster import exchange
from hogwild.errors import InputError, RunFailed
from hogwild.launch import lifeline, shipping
from hogwild.launch.signals import STOPPING
from hogwild.metrics.wire import Address, Sender
from hogwild.rank import collector, evaluator
from hogwild.rank.channel import Channel, Message
from hogwild.rank.roles import Post, Roles
from hogwild.shared import cuda, pages
from hogwild.shared import layout as at
from hogwild.shared.slot import Slot


def live(channel: Channel, lifeline_fd: int) -> NoReturn:
    status, pid = 1, os.getpid()
    try:
        os.setpgid(0, 0)
        lifeline.arm(lifeline_fd)
        channel.send("born", pid=pid)
        _play(channel.receive(), channel)
        channel.send("done")
        status = 0
        atexit._run_exitfuncs()
        gc.collect()  # Closes, and so flushes, the files that the task left open.
    except BaseException as error:
        if os.getpid() == pid:  # Not a child that the task forked, on its way out.
            known = {InputError: "input", RunFailed: "failed"}
            cause = next((name for kind, name in known.items() if isinstance(error, kind)), "raised")
            text = "".join(traceback.format_exception(error)).rstrip() if cause == "raised" else str(error)
            channel.send("error", cause=cause, text=text)
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(status)


def _play(order: Message, channel: Channel) -> None:
    _take_seat(order)
    roles: Roles | None = shipping.unpack(order["fds"], order["environment"]) if order["fds"] else None
    gc.enable()
    role, run_dir, address = order["role"], Path(order["run_dir"]), Address(*order["address"])
    if role == "collector":
        listeners = [] if roles is None else [roles.listener(inline=False)]
        collector.serve(run_dir, address, listeners, order["tensorboard"], channel)
        return
    assert roles is not None
    if role == "loader":
        roles.serve_cache(order["index"], channel)
        return
    if role == "exchanger":
        assert roles.link is not None
        for number in STOPPING:  # Slurm signals every process, and the last checkpoint needs one more round.
            signal.signal(number, signal.SIG_IGN)
        exchange.serve(roles.link, roles.weights, roles.host, roles.config.cluster, channel)
        return
    slot = Slot(roles.control, order["index"] if role == "rank" else at.EVALUATOR, channel.nudge)
    with Sender(address) as sender:
        post = Post(
            slot, cuda.select(order["gpu_uuid"]), run_dir, sender.send, first_rank=roles.host.first_rank
        )
        if role == "evaluator":
            evaluator.serve(roles, post, channel)
        else:
            with roles.attach(post) as worker:
                worker.train()


def _take_seat(order: Message) -> None:
    with suppress(OSError):  # The cores were taken away meanwhile; the launcher will seat it anew.
        os.sched_setaffinity(0, order["cores"])
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"hogwild-{order['role'][:4]}{order['index']}")
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if order["threads"] > 1:
        torch.set_num_threads(order["threads"])
        threadpool_limits(order["threads"], "blas")
    # Decayed moments are denormal for thousands of steps, and arithmetic on those is very slow.
    torch.set_flush_denormal(True)
    pages.keep_freed_memory()
