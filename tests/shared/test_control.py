"""The control block, under processes that are killed at any instruction."""

import os
import random
import signal
import time

from hogwild.shared import atomic
from hogwild.shared.arena import shared_words
from hogwild.shared.control import Control
from hogwild.shared.slot import Slot


def test_no_ticket_is_lost_or_counted_twice_whenever_a_rank_is_killed():
    atomic.load_kernels()
    control, total = Control(), 200_000
    control.ranks_seen, done = 3, shared_words("test", total).numpy()

    def start(rank):
        if pid := os.fork():
            return pid
        try:
            slot = Slot(control, rank, lambda: None)
            while (ticket := slot.claim(total)) is not None:
                slot.enter()
                done[ticket] += 1
                slot.commit(ticket, 2, False, 0)
        finally:
            os._exit(0)

    pids, kills = [start(rank) for rank in range(3)], 0
    while control.counts().steps < total and kills < 150:
        time.sleep(random.random() / 1000)
        rank = random.randrange(3)
        os.kill(pids[rank], signal.SIGKILL)
        os.waitpid(pids[rank], 0)
        control.recover(rank)
        pids[rank], kills = start(rank), kills + 1
    for pid in pids:
        os.waitpid(pid, 0)
    assert (control.counts().steps, control.counts().samples) == (total, 2 * total)
    assert control.position() == (total, {})
    assert done.min() == 1
    assert done.sum() - total <= kills
