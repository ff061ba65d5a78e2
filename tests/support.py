"""What tests and benchmarks share: commands, ports and test hosts."""

import contextlib
import os
import socket
import subprocess
import uuid
from dataclasses import dataclass


def run(*command, timeout=120, **environment):
    """Runs a command to its end, with extra environment variables."""
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **{k: str(v) for k, v in environment.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class NoNamespacesError(Exception):
    """This user or machine cannot create network namespaces."""


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@dataclass
class Host:
    """A network namespace with one link, named link0."""

    name: str
    address: str

    def command(self, *words):
        """The command line that runs `words` on this host."""
        return ["ip", "netns", "exec", self.name, *map(str, words)]

    def ip(self, *words):
        _ip("-n", self.name, *words)

    def limit(self, link, rate):
        """Limits what leaves through `link`."""
        shape = f"tc qdisc add dev {link} root tbf rate {rate}"
        shape += " burst 256kb latency 100ms"
        subprocess.run(self.command(*shape.split()), check=True)

    def bring_up(self, rate):
        self.ip("address", "add", f"{self.address}/24", "dev", "link0")
        self.ip("link", "set", "link0", "up")
        self.ip("link", "set", "lo", "up")
        if rate:
            self.limit("link0", rate)

    def cut_link(self):
        self.ip("link", "set", "link0", "down")

    def bytes_sent(self):
        counter = "/sys/class/net/link0/statistics/tx_bytes"
        return int(subprocess.check_output(self.command("cat", counter)))


@contextlib.contextmanager
def namespaces(count):
    """Hosts that have no link yet."""
    stem = f"costep-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{stem}-{i}", f"10.77.0.{i + 1}") for i in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.name)
                stack.callback(_ip, "netns", "delete", host.name)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError("needs root and iproute2") from error
        yield hosts


@contextlib.contextmanager
def two_hosts(rate=None):
    """Two namespaces joined by a link, limited to a rate such as "100mbit"."""
    with namespaces(2) as hosts:
        ends = [["name", "link0", "netns", host.name] for host in hosts]
        _ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host in hosts:
            host.bring_up(rate)
        yield hosts
