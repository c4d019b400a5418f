"""`relay DELAY_S`: two tun devices, and every packet passed from one to the other after a delay.

It stands in for netem, which many kernels lack. It ends when its input is closed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001


def _device(name: str) -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN_NO_PI))
    return fd


def relay(delay_s: float) -> None:
    first, second = _device("link0"), _device("link1")
    other = {first: second, second: first}
    queue: deque[tuple[float, int, bytes]] = deque()
    print("ready", flush=True)
    while True:
        wait_s = max(0.0, queue[0][0] - time.monotonic()) if queue else None
        for fd in select.select([0, *other], [], [], wait_s)[0]:
            if fd == 0:
                return
            queue.append((time.monotonic() + delay_s, other[fd], os.read(fd, 1 << 16)))
        while queue and queue[0][0] <= time.monotonic():
            _, fd, packet = queue.popleft()
            try:
                os.write(fd, packet)
            except OSError:  # That end is down, and the packet is lost.
                continue


if __name__ == "__main__":
    relay(float(sys.argv[1]))
