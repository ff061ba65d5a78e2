"""An error that nobody reads is logged once, and any other is not."""

import gc

import pytest
import torch

from costep import rpc
from tests.rpc.workers import eventually, holds_nothing

pytestmark = pytest.mark.usefixtures("job")


def fail(word):
    raise ValueError(word)


@pytest.mark.parametrize("to", [0, 1])
@pytest.mark.parametrize(
    ("start", "read"),
    [
        (rpc.rpc_async, lambda future: future.wait()),
        (rpc.rpc_async, lambda future: torch.futures.wait_all([future])),
        (rpc.remote, lambda rref: rref.to_here()),
    ],
    ids=["wait", "wait_all", "to_here"],
)
def test_only_an_unread_error_is_logged(start, read, to, capfd):
    with pytest.raises(ValueError, match="was read"):
        read(start(to, fail, ("was read",)))
    gc.collect()
    start(to, fail, ("was dropped",))
    assert holds_nothing(4)
    log = []

    def is_logged():
        log.append(capfd.readouterr().err)
        return "was dropped" in "".join(log)

    assert eventually(is_logged, 10)
    assert "".join(log).count("dropped unread") == 1
