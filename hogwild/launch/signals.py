"""Turning the signals that ask a run to stop into a flag."""

import signal
import threading
from contextlib import ExitStack
from typing import Self

from hogwild.runs.summary import Result

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopSignals(ExitStack):
    received: str | None = None
    """The name of the first that came."""

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other can have handlers.
            for number in STOPPING:
                before = signal.getsignal(number)
                if before is not None and (number, before) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                    signal.signal(number, self._note)
                    self.callback(signal.signal, number, before)
        return self

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt  # The second Ctrl-C, which must get through whatever is stuck.
        self.received = self.received or signal.Signals(number).name


def pass_on(result: Result) -> Result:
    """With the checkpoint written, lets the signal do to the caller's program what it would have done."""
    if result.status == "stopped":
        signal.raise_signal(signal.Signals[str(result.stop_reason)])
    return result
