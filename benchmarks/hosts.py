"""Starts a benchmark's ranks in network namespaces."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.delay import delay_line
from tests.support import Host, NoNamespacesError, namespaces, two_hosts


def link_bytes() -> int:
    """What has crossed this host's link so far, in both directions."""
    folder = Path("/sys/class/net/link0/statistics")
    return sum(
        int((folder / f"{way}_bytes").read_text()) for way in ("rx", "tx")
    )


@contextlib.contextmanager
def switched(count: int, rate: str) -> Iterator[list[Host]]:
    """Hosts on a switch, each with a link of `rate` in either direction."""
    with namespaces(count + 1) as (*hosts, switch):
        switch.ip("link", "add", "switch", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            port, far = f"port{number}", ("link0", "netns", host.name)
            switch.ip("link", "add", port, "type", "veth", "peer", *far)
            switch.ip("link", "set", port, "master", "switch", "up")
            switch.limit(port, rate)
            host.bring_up(rate)
        yield hosts


def run_on_hosts(
    words: list[str], rate: str, size: int, count: int = 2, delay: float = 0
) -> None:
    """Runs a module with its arguments as `size` ranks on `count` hosts.

    `delay` is in seconds, each way.
    """
    if delay:
        network = delay_line(count, rate, delay)
    else:
        network = two_hosts(rate) if count == 2 else switched(count, rate)
    try:
        with network as hosts:
            job = {
                **os.environ,
                "MASTER_ADDR": hosts[0].address,
                "MASTER_PORT": "29500",
                "WORLD_SIZE": str(size),
                "GLOO_SOCKET_IFNAME": "link0",
                "OMP_NUM_THREADS": "1",
            }
            command = [sys.executable, "-m", f"benchmarks.{words[0]}"]
            ranks = [
                subprocess.Popen(
                    hosts[count * r // size].command(*command, *words[1:]),
                    env={**job, "RANK": str(r)},
                )
                for r in range(size)
            ]
            if status := max(abs(rank.wait()) for rank in ranks):
                sys.exit(status)
    except NoNamespacesError as error:
        print(f"\nThe {words[0]} benchmark {error}.")
        sys.exit()
