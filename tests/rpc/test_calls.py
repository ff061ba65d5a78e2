import gc
import os
import signal
import threading

import pytest
import torch

from costep import CommError, UsageError, rpc
from tests.rpc.workers import eventually

pytestmark = pytest.mark.usefixtures("job")


def own_name():
    return rpc.get_worker_info().name


def affine(x, scale=1, shift=0):
    return x * scale + shift


def throw(cls, *args):
    raise cls(*args)


@pytest.mark.parametrize("rank", [0, 2])
def test_workers_go_by_name_rank_or_info(rank):
    name = f"worker{rank}"
    info = rpc.get_worker_info(name)
    assert (info.name, info.id) == (name, rank)
    for to in (name, rank, info):
        assert rpc.rpc_sync(to, own_name) == name
    assert rpc.rpc_sync(rank, rpc.get_worker_info) == info


def test_the_three_calls_agree():
    call = {"args": (torch.arange(3),), "kwargs": {"scale": 2, "shift": 1}}
    assert rpc.rpc_sync(1, affine, **call).tolist() == [1, 3, 5]
    assert rpc.rpc_async(1, affine, **call).wait().tolist() == [1, 3, 5]
    assert rpc.remote(1, affine, **call).to_here().tolist() == [1, 3, 5]


def test_futures_are_pytorchs():
    futures = [rpc.rpc_async(i % 4, affine, (i, 2)) for i in range(200)]
    assert isinstance(futures[0], torch.futures.Future)
    assert torch.futures.wait_all(futures) == list(range(0, 400, 2))
    chained = rpc.rpc_async(1, affine, (1, 2)).then(
        lambda done: rpc.rpc_async(2, affine, (done.value(), 5)).wait()
    )
    assert chained.wait() == 10
    with pytest.raises(ZeroDivisionError):
        torch.futures.wait_all([rpc.rpc_async(1, divmod, (1, 0))])


def test_mistakes_are_refused_at_the_caller():
    with pytest.raises(UsageError, match="'nobody'"):
        rpc.rpc_sync("nobody", own_name)
    with pytest.raises(UsageError, match="rank 4"):
        rpc.rpc_async(4, own_name)
    with pytest.raises(UsageError, match="name, a rank"):
        rpc.remote(1.5, own_name)
    with pytest.raises(UsageError, match="timeout"):
        rpc.rpc_sync(1, own_name, timeout=-2)
    with pytest.raises(UsageError, match="number of seconds, but is a str"):
        rpc.rpc_sync(1, own_name, timeout="5")
    with pytest.raises(UsageError, match="number of seconds"):
        rpc.shutdown(timeout="5")
    with pytest.raises(TypeError, match="callable"):
        rpc.rpc_sync(1, 3)
    for args in (torch.ones(2), 3):
        with pytest.raises(TypeError, match="tuple"):
            rpc.rpc_sync(1, affine, args=args)
    with pytest.raises(TypeError, match="pickle"):
        rpc.rpc_sync(1, affine, (rpc.RRef(1), threading.Lock()))
    with pytest.raises(UsageError, match="already initialized"):
        rpc.init_rpc("again")


def test_a_result_that_cannot_travel_is_an_error():
    with pytest.raises(TypeError, match="pickle"):
        rpc.rpc_sync(1, threading.Lock)
    with pytest.raises(UsageError, match="only CPU and GPU tensors"):
        rpc.rpc_sync(1, torch.empty, (1,), {"device": "meta"})


class StatusError(Exception):
    def __init__(self, code, reason):
        super().__init__(f"status {code}: {reason}")
        self.code = code
        self.lock = threading.Lock()


class TerseError(Exception):
    def __str__(self):
        return "terse"


@pytest.mark.parametrize(
    ("cls", "args", "message"),
    [
        (ValueError, ("two\nlines é",), "two\nlines é"),
        (KeyError, ("key",), "'key'"),
        (FileNotFoundError, (2, "gone"), "[Errno 2] gone"),
        (UnicodeDecodeError, ("utf-8", b"x", 0, 1, "why"), "why"),
        (StatusError, (404, "lost"), "status 404: lost"),
        (TerseError, (), "terse"),
    ],
)
def test_an_exception_keeps_type_message_traceback_and_worker(
    cls, args, message
):
    for call in (
        lambda: rpc.rpc_sync(1, throw, (cls, *args)),
        lambda: rpc.rpc_async(1, throw, (cls, *args)).wait(),
        lambda: rpc.remote(1, throw, (cls, *args)).to_here(),
        lambda: rpc.rpc_sync(2, rpc.rpc_sync, (1, throw, (cls, *args))),
    ):
        with pytest.raises(cls) as caught:
            call()
        for part in (message, "'worker1'", "in throw\n    raise cls(*args)"):
            assert part in str(caught.value)
        if cls is StatusError:
            assert caught.value.code == 404


def throw_local():
    class HiddenError(LookupError):
        pass

    raise HiddenError("hidden")


def test_an_exception_that_cannot_be_rebuilt_takes_the_nearest_class():
    with pytest.raises(LookupError, match=r"hidden\n.*HiddenError"):
        rpc.rpc_sync(1, throw_local)
    with pytest.raises(RuntimeError, match="SystemExit"):
        rpc.rpc_sync(1, throw, (SystemExit, 3))


def bounce(hops, fail=False):
    if hops == 0:
        return 1 // (not fail) - 1
    other = (rpc.get_worker_info().id + 1) % 2
    futures = [rpc.rpc_async(other, bounce, (hops - 1, fail))]
    return 1 + torch.futures.wait_all(futures)[0]


def test_calls_nest_far_deeper_than_the_pool():
    futures = [rpc.rpc_async(1, bounce, (40,)) for _ in range(6)]
    assert torch.futures.wait_all(futures) == [40] * 6
    with pytest.raises(ZeroDivisionError) as caught:
        bounce(40, fail=True)
    assert len(str(caught.value)) < 100_000


class Batcher:
    """Answers no call until it has `size` of them."""

    def __init__(self, size):
        self.size, self.values = size, []
        self.lock, self.total = threading.Lock(), torch.futures.Future()

    @rpc.functions.async_execution
    def add(self, value):
        with self.lock:
            self.values.append(value)
            if len(self.values) == self.size:
                self.total.set_result(sum(self.values))
        return self.total


@rpc.functions.async_execution
def forward(to, *call):
    return rpc.rpc_async(to, *call)


@rpc.functions.async_execution
def not_a_future():
    return 1


def test_async_execution_holds_no_thread():
    batcher = rpc.remote(1, Batcher, (50,))
    futures = [batcher.rpc_async().add(i) for i in range(50)]
    assert torch.futures.wait_all(futures) == [1225] * 50
    assert rpc.remote(1, forward, (2, own_name)).to_here() == "worker2"
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(1, forward, (2, divmod, (1, 0)))
    with pytest.raises(UsageError, match="must return a Future"):
        rpc.rpc_sync(1, not_a_future)


def test_a_timeout_of_none_is_the_default():
    rref = rpc.remote(1, own_name, timeout=None)
    assert rref.to_here(None) == rpc.rpc_sync(1, own_name, timeout=None)
    assert rref.rpc_async(timeout=None).upper().wait() == "WORKER1"


def test_a_timeout_is_a_runtime_error():
    assert rpc.get_rpc_timeout() == 60
    event = rpc.remote(1, threading.Event)
    with pytest.raises(
        RuntimeError, match=r"'worker1'.*after 0\.1 s"
    ) as caught:
        event.rpc_sync(timeout=0.1).wait()
    assert isinstance(caught.value, CommError)
    event.rpc_sync().set()


@pytest.mark.parametrize("how", ["rpc_sync", "rpc_async", "remote"])
def test_a_wait_yields_to_ctrl_c(how):
    event = rpc.remote(1, threading.Event)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        result = getattr(event, how)(timeout=0).wait()
        result.wait() if how == "rpc_async" else result.to_here(0)
    event.rpc_sync().set()


def test_the_callee_has_the_callers_grad_mode():
    assert rpc.rpc_sync(1, torch.is_grad_enabled)
    with torch.no_grad():
        assert not rpc.rpc_sync(1, rpc.rpc_sync, (2, torch.is_grad_enabled))


def test_callbacks_may_all_wait_for_one_other_future():
    event = rpc.remote(1, threading.Event)
    shared, waiting = event.rpc_async().wait(), threading.Semaphore(0)
    start = rpc.remote(2, threading.Event)
    chains = [
        start.rpc_async()
        .wait()
        .then(lambda _: waiting.release() or shared.wait())
        for _ in range(8)
    ]
    rpc.rpc_sync(3, set_event, (start,))
    for _ in range(4):  # Every thread for callbacks is now taken.
        assert waiting.acquire(timeout=60)
    event.rpc_sync().set()
    assert torch.futures.wait_all(chains) == [True] * 8


def test_callbacks_may_all_wait_for_what_is_queued_behind_them():
    first, second = (rpc.remote(i, threading.Event) for i in (1, 2))
    behind = second.rpc_async().wait().then(lambda done: done.value())
    waiting = threading.Semaphore(0)

    def block(_):
        waiting.release()
        return torch.futures.wait_all([behind])

    chains = [first.rpc_async().wait().then(block) for _ in range(8)]
    rpc.rpc_sync(3, set_event, (first,))
    for _ in range(4):  # Every thread for callbacks is now taken.
        assert waiting.acquire(timeout=60)
    second.rpc_sync().set()
    assert eventually(lambda: all(chain.done() for chain in chains))
    assert torch.futures.wait_all(chains) == [[True]] * 8


def set_event(event):
    event.rpc_sync().set()


@pytest.mark.parametrize(
    "wait", [lambda f: f.wait(), lambda f: torch.futures.wait_all([f])]
)
def test_a_failed_future_keeps_no_frame_alive(wait):
    def attempt():
        held = rpc.remote(1, list)
        future = rpc.rpc_async(1, divmod, (held, 0))
        with pytest.raises(TypeError):
            wait(future)

    attempt()
    assert eventually(lambda: gc.collect() >= 0 and not any(rpc.statistics()))


def test_many_threads_call_at_once():
    results = [None] * 8

    def work(i):
        results[i] = [rpc.rpc_sync(j % 4, affine, (j, i)) for j in range(100)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[j * i for j in range(100)] for i in range(8)]
