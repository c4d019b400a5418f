"""Two hosts, each an unnamed network namespace and one core. Nothing outside the namespaces is touched."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from benchmarks.frame.launcher import child_environment, die_with_parent
from hogwild.errors import InputError

ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Network(ExitStack):
    def __init__(self, round_trip_s: float = 0.0) -> None:
        super().__init__()
        self._round_trip_s, self._cores = round_trip_s, sorted(os.sched_getaffinity(0))

    def __enter__(self) -> Self:
        if os.geteuid() or len(self._cores) < 2:
            raise InputError("This needs two cores, and root for its namespaces. Try it under: unshare -rn")
        with ExitStack() as failed:
            failed.push(self)
            holder = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
            self._pids = [self._helper(holder) for _ in ADDRESSES]
            if self._round_trip_s:
                relay = str(Path(__file__).with_name("relay.py"))
                self._helper([*self._enter(0), sys.executable, relay, str(self._round_trip_s / 2)])
            else:
                self._ip(0, "link add name link0 type veth peer name link1")
            self._ip(0, f"link set link1 netns {self._pids[1]}")
            for host, address in enumerate(ADDRESSES):
                self._ip(host, f"address add {address}/24 dev link{host}")
                self._ip(host, f"link set link{host} mtu 65000 up")
                self._ip(host, "link set lo up")
            failed.pop_all()
        return self

    def _helper(self, command: Sequence[str]) -> int:
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout is not None
        if not process.stdout.readline():
            raise InputError(f"This machine does not allow: {' '.join(command)}")
        return process.pid

    def _enter(self, host: int) -> list[str]:
        return ["nsenter", f"--net=/proc/{self._pids[host]}/ns/net"]

    def _ip(self, host: int, command: str) -> None:
        subprocess.run([*self._enter(host), "ip", *command.split()], check=True)

    def set_link(self, *, up: bool) -> None:
        self._ip(1, f"link set link1 {'up' if up else 'down'}")

    def sent_bytes(self) -> int:
        """By the first host, as its kernel counts them."""
        lines = Path(f"/proc/{self._pids[0]}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if "link0:" in line)

    def start(self, host: int, arguments: Sequence[Any], folder: Path) -> subprocess.Popen[bytes]:
        """Python, on that host. Its output goes to output.txt in the folder."""
        folder.mkdir(exist_ok=True)
        own = {"GLOO_SOCKET_IFNAME": f"link{host}", "HOGWILD_LEASE_DIR": str(folder / "leases")}
        own["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with (folder / "output.txt").open("wb") as output:
            process = subprocess.Popen(
                [
                    *self._enter(host),
                    "taskset",
                    "-c",
                    str(self._cores[host]),
                    sys.executable,
                    *map(str, arguments),
                ],
                cwd=folder,
                env=child_environment() | own,
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: die_with_parent(signal.SIGTERM),  # torchrun then ends its worker.
            )
        self.callback(process.wait)
        self.callback(process.terminate)
        return process
