"""Hosts whose packets take a while, also on kernels without netem.

Each host's link is a TUN device, and two threads of this process carry the
packets between them. Those are large, so that they are few.
"""

import contextlib
import fcntl
import os
import queue
import select
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tests.support import Host, namespaces

MTU = 32768
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def open_link(host: Host) -> int:
    """Moves the calling thread to `host`, and makes its device."""
    with open(f"/run/netns/{host.name}") as namespace:
        os.setns(namespace, os.CLONE_NEWNET)
    link = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", b"link0", IFF_TUN | IFF_NO_PI)
    fcntl.ioctl(link, TUNSETIFF, request)
    return link


@contextlib.contextmanager
def delay_line(count: int, rate: str, delay: float) -> Iterator[list[Host]]:
    """Hosts that send at `rate`, and hear each other `delay` seconds later."""
    packets: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()
    stop = threading.Event()

    def take() -> None:
        while not stop.is_set():
            for link in select.select(links, [], [], 0.1)[0]:
                packets.put((time.monotonic() + delay, os.read(link, MTU)))
        packets.put(None)

    def deliver() -> None:
        for due, packet in iter(packets.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            if packet[0] >> 4 == 4 and 0 < packet[19] <= count:  # IPv4, to us
                os.write(links[packet[19] - 1], packet)

    with namespaces(count) as hosts, contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as traveller:
            links = list(traveller.map(open_link, hosts))
        for host, link in zip(hosts, links, strict=True):
            stack.callback(os.close, link)
            host.ip("link", "set", "link0", "mtu", str(MTU))
            host.bring_up(rate)
        carriers = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(stop.set)
        carriers.submit(take)
        carriers.submit(deliver)
        yield hosts
