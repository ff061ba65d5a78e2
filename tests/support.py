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

    def cut_link(self):
        _ip("-n", self.name, "link", "set", "link0", "down")

    def bytes_sent(self):
        counter = "/sys/class/net/link0/statistics/tx_bytes"
        return int(subprocess.check_output(self.command("cat", counter)))


@contextlib.contextmanager
def two_hosts(rate=None):
    """Two namespaces joined by a link, limited to a rate such as "100mbit"."""
    stem = f"costep-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{stem}-{i}", f"10.77.0.{i + 1}") for i in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.name)
                stack.callback(_ip, "netns", "delete", host.name)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError("needs root and iproute2") from error
        ends = [["name", "link0", "netns", host.name] for host in hosts]
        _ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host in hosts:
            address = f"{host.address}/24"
            _ip("-n", host.name, "address", "add", address, "dev", "link0")
            _ip("-n", host.name, "link", "set", "link0", "up")
            _ip("-n", host.name, "link", "set", "lo", "up")
            if rate:
                shape = f"tc qdisc add dev link0 root tbf rate {rate}"
                shape += " burst 256kb latency 100ms"
                subprocess.run(host.command(*shape.split()), check=True)
        yield hosts
