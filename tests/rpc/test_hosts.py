"""RPC between two network namespaces, which count as two hosts."""

import contextlib
import functools
import os
import pickle
import random
import socket
import struct
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from costep import CommError, UsageError, rpc
from tests.rpc.workers import eventually, init, run_job

SECRET = "correct horse battery staple"


def identity(value):
    return value


def exchange(rank, size):
    init(rank, size)
    x = torch.randn(700, 3000).t()
    rref = rpc.remote((rank + 1) % size, identity, (x,))
    for peer in range(size):
        assert torch.equal(rpc.rpc_sync(peer, rpc.RRef.to_here, (rref,)), x)
    rpc.shutdown()
    return True


@pytest.mark.parametrize("source", ["variable", "file", "none"])
def test_three_workers_on_two_hosts(hosts, source, tmp_path):
    file = tmp_path / "secret"
    file.write_text(SECRET + "\n")
    environment = {
        "variable": {"COSTEP_RPC_SECRET": SECRET},
        "file": {"COSTEP_RPC_SECRET_FILE": str(file)},
        "none": {"COSTEP_RPC_INSECURE": "1"},
    }[source]
    assert run_job(exchange, 3, hosts, **environment) == [True] * 3


def refused(secrets, rank, size):
    method = f"file://{os.environ['FILE']}"
    options = {"insecure": True} if secrets[rank] is None else {}
    with pytest.raises((UsageError, CommError)) as caught:
        init(
            rank,
            size,
            init_method=method,
            secret=secrets[rank] or "",
            **options,
        )
    return str(caught.value)


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        (["", ""], "COSTEP_RPC_INSECURE=1"),
        (["short", "short"], "at least 16"),
        ([SECRET, SECRET.upper()], "another secret than this one; give every"),
        ([SECRET, None], "the same COSTEP_RPC_SECRET"),
        ([SECRET, "short"], "at least 16"),
    ],
)
def test_start_up_fails_without_one_secret(hosts, secrets, message, tmp_path):
    main = functools.partial(refused, secrets)
    for error in run_job(main, 2, hosts, FILE=str(tmp_path / "store")):
        assert message in error


def with_a_padded_secret(rank, size):
    source = ["COSTEP_RPC_SECRET_FILE", "COSTEP_RPC_SECRET"][rank]
    os.environ[source] = [os.environ["FILE"], f"{SECRET}\n"][rank]
    os.environ["COSTEP_HOST"] = str(rank)
    return exchange(rank, size)


def test_what_surrounds_a_secret_does_not_count(tmp_path):
    file = tmp_path / "secret"
    file.write_text(f" \t{SECRET} \r\n", encoding="utf-8-sig")
    assert run_job(with_a_padded_secret, 2, FILE=str(file)) == [True] * 2


@pytest.mark.parametrize(
    ("name", "message"), [(".", "is a folder"), ("absent", "No such file")]
)
def test_a_bad_secret_file_is_named(hosts, name, message, tmp_path):
    files = {
        "FILE": str(tmp_path / "store"),
        "COSTEP_RPC_SECRET_FILE": str(tmp_path / name),
    }
    main = functools.partial(refused, [SECRET, ""])
    assert all(message in error for error in run_job(main, 2, hosts, **files))


def overheard(rank, size):
    """Whether a call's text shows on this worker's own link."""
    store = Path(os.environ["FILE"])
    init(rank, size, init_method=f"file://{store}")
    heard = b""
    if rank == 0:
        assert SECRET.encode() not in store.read_bytes()
        every_protocol = socket.htons(3)
        with socket.socket(
            socket.AF_PACKET, socket.SOCK_RAW, every_protocol
        ) as tap:
            tap.setblocking(False)
            rpc.rpc_sync(1, identity, ("a private matter",))
            with contextlib.suppress(BlockingIOError):
                while True:
                    heard += tap.recv(1 << 16)
    rpc.shutdown()
    return b"a private matter" in heard


@pytest.mark.parametrize("secret", [SECRET, ""])
def test_a_secret_encrypts_the_link(hosts, secret, tmp_path):
    environment = {"COSTEP_RPC_SECRET": secret, "COSTEP_RPC_INSECURE": "1"}
    heard, _ = run_job(
        overheard, 2, hosts, FILE=str(tmp_path / "store"), **environment
    )
    assert heard == (not secret)


def listeners():
    """The IPv4 addresses and ports that are open in this namespace."""
    table = Path("/proc/thread-self/net/tcp").read_text()
    rows = [row.split() for row in table.splitlines()]
    pairs = [row[1].split(":") for row in rows if row[3] == "0A"]
    return [
        (socket.inet_ntoa(struct.pack("<I", int(address, 16))), int(port, 16))
        for address, port in pairs
    ]


def own_rpc_address():
    """With a file store, the only port in this namespace is the worker's."""
    (listening,) = listeners()
    return listening


def apart_on_one_machine(by, rank, size):
    """The addresses on which a group and RPC listen."""
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    if by == "user":
        os.seteuid(rank * 65534)
    else:
        os.environ["COSTEP_HOST"] = f"host{rank}"
    dist.init_process_group("costep", rank=rank, world_size=size)
    init(rank, size, secret=SECRET)
    assert rpc.rpc_sync(1 - rank, abs, (-rank,)) == rank
    store = int(os.environ["MASTER_PORT"])
    addresses = [address for address, port in listeners() if port != store]
    dist.barrier()
    rpc.shutdown()
    return addresses


@pytest.mark.parametrize("by", ["user", "label"])
def test_hosts_on_one_machine_stay_on_loopback(hosts, by):
    # Gloo and RPC each listen once in each process.
    assert (
        run_job(functools.partial(apart_on_one_machine, by), 2, hosts[:1])
        == [["127.0.0.1"] * 4] * 2
    )


def send_without_a_key(address, frames):
    """Speaks ZeroMQ's protocol in the clear, as a program outside the job."""
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    with socket.create_connection(address) as link:
        link.sendall(greeting + bytes([4, len(ready)]) + ready)
        with contextlib.suppress(ConnectionError):
            heard = b""
            while b"READY" not in heard and (more := link.recv(256)):
                heard += more
            for frame in frames:
                link.sendall(b"\x02" + struct.pack(">Q", len(frame)) + frame)
            # A frame over the limit, which makes the worker hang up.
            link.sendall(b"\x02" + struct.pack(">Q", 1 << 40))
            while link.recv(1 << 16):
                pass


def send_without_a_handshake(address, frame):
    """Speaks the first version of ZeroMQ's protocol, which has no security."""
    with socket.create_connection(address) as link:
        length = b"\xff" + struct.pack(">Q", len(frame) + 1)
        link.sendall(b"\x01\x00" + length + b"\x00" + frame)
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_WR)
            while link.recv(1 << 16):
                pass


def request(function, *args):
    """A well-formed request, as from rank 0, of a call that no one awaits."""
    call = pickle.dumps((function, args, {}, None))
    body = struct.pack("<BQ8sBQ", 4, 8, b"<python>", 6, len(call)) + call
    head = struct.pack("<3x6Q2I", 1 << 40, 0, 0, 0, 0, len(body), 0, 0)
    return b"cRPC\x01\x00" + bytes(4) + head + body


marks = []


def mark(text):
    marks.append(text)


def garbage(rank, size):
    init(rank, size, init_method=f"file://{os.environ['FILE']}")
    if rank == 0:
        address, chance = own_rpc_address(), random.Random(0)
        with socket.create_connection(address) as link:
            link.sendall(chance.randbytes(1000))
        valid = request(mark, "outsider")
        frames = [chance.randbytes(chance.randrange(99)) for _ in range(500)]
        frames += [valid[:10] + frame for frame in frames]
        frames += [valid[:end] for end in range(len(valid))]
        send_without_a_key(address, [*frames, valid])
        send_without_a_handshake(address, valid)
        if not os.environ["COSTEP_RPC_SECRET"]:
            assert eventually(lambda: len(marks) == 2, 10)
        rpc.rpc_sync(1, rpc.rpc_sync, (0, mark, ("member",)))
        rpc.shutdown(graceful=False)
    else:
        with pytest.raises(CommError, match="has shut down"):
            rpc.shutdown()
    return marks


@pytest.mark.parametrize("secret", [SECRET, ""])
def test_garbage_is_survived_and_outsiders_are_kept_out(
    hosts, secret, tmp_path
):
    environment = {"COSTEP_RPC_SECRET": secret, "COSTEP_RPC_INSECURE": "1"}
    ran, _ = run_job(
        garbage, 2, hosts, FILE=str(tmp_path / "store"), **environment
    )
    # Without a secret the same request does run, so it is well formed.
    assert ran == (["member"] if secret else ["outsider"] * 2 + ["member"])


def cut_off(rank, size):
    init(rank, size, heartbeat_timeout=1.5, secret=SECRET)
    if rank == 0:
        assert rpc.rpc_sync(1, abs, (-1,)) == 1
        subprocess.run(["ip", "link", "set", "link0", "down"], check=True)
    with pytest.raises(CommError, match="cut off") as caught:
        rpc.shutdown()
    return f"'worker{1 - rank}'" in str(caught.value)


def test_a_cut_link_is_noticed_on_both_sides(hosts):
    assert run_job(cut_off, 2, hosts) == [True, True]
