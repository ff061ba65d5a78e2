import collections
import dataclasses

import pytest
import torch

from costep import UsageError, rpc
from costep.rpc._pickling import dumps

pytestmark = pytest.mark.usefixtures("job")

QUANTIZED = ("qint", "quint")
DTYPES = sorted(
    {
        value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype) and not name.startswith(QUANTIZED)
    },
    key=str,
)


def identity(value):
    return value


def twice(x):
    return 2 * x


def echo(value):
    return rpc.rpc_sync(1, identity, (value,))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits():
    for size in (48, 1 << 17):
        bits = torch.randint(2, (size,), dtype=torch.uint8)
        sent = [bits.view(dtype) for dtype in DTYPES]
        for got, dtype in zip(echo(sent), DTYPES, strict=True):
            assert got.dtype == dtype
            assert torch.equal(got.view(torch.uint8), bits)


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "column": lambda x: x[..., 1],
    "offset": lambda x: x[1],
    "stepped": lambda x: x[:, ::2, 1:],
    "expanded": lambda x: x[:1].expand(5, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 2),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
    "conjugate": lambda x: torch.complex(x, x + 1).conj(),
    "negative": lambda x: torch.complex(x, x + 1).conj().imag,
    "channels_last": lambda x: x[None].to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("width", [4, 20_000])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, width):
    sent = VIEWS[view](torch.randn(2, 3, width))
    got = echo(sent)
    assert torch.equal(got, sent)
    assert got.untyped_storage().nbytes() == sent.numel() * sent.itemsize
    if view in ("transposed", "channels_last"):
        assert got.stride() == sent.stride()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_layouts(layout):
    dense = torch.randn(4, 6).relu()
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    sent = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    got = echo(sent.requires_grad_())
    assert got.layout == sent.layout and got.requires_grad
    assert torch.equal(got.detach().to_dense(), dense)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_uncoalesced_tensor_stays_so():
    sent = torch.sparse_coo_tensor([[2, 0, 2]], torch.randn(3, 2), (10**9, 2))
    got = echo(sent)
    assert not got.is_coalesced() and echo(sent.coalesce()).is_coalesced()
    assert torch.equal(got._indices(), sent._indices())
    assert torch.equal(got._values(), sent._values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantized(dtype):
    x, scales, zeros = torch.randn(2, 3), torch.rand(3) + 0.1, torch.arange(3)
    for sent in (
        torch.quantize_per_tensor(x, 0.1, 3, dtype),
        torch.quantize_per_channel(x, scales, zeros, 1, dtype),
    ):
        got = echo(sent)
        assert got.dtype == dtype
        assert torch.equal(got.dequantize(), sent.dequantize())


def test_simple_values_keep_their_types_and_identities():
    x, noted = torch.ones(1), torch.ones(1)
    noted.note = "kept"
    for value in (
        None,
        True,
        1,
        1 << 70,
        1.5,
        "a",
        "\ud800",
        b"a",
        (),
        {},
        echo,
    ):
        got = echo(value)
        assert got == value and type(got) is type(value)
    first, second = echo((x, x))
    assert first is second
    assert echo(noted).note == "kept"
    assert type(echo(x.shape)) is torch.Size


@dataclasses.dataclass
class Batch:
    items: object


class Tagged(torch.Tensor):
    pass


def test_tensors_stay_out_of_the_pickle_wherever_they_are():
    x = torch.randn(100_000)
    tagged = x.as_subclass(Tagged)
    tagged.note = "kept"
    model = torch.nn.Linear(300, 300)
    sent = Batch({"a": collections.deque([(x, x)]), "b": {tagged}, "c": model})
    assert len(dumps(sent)[0]) < 2000

    got = echo(sent).items
    (first, second), (subclass,) = got["a"][0], got["b"]
    assert first is second and torch.equal(first, x)
    assert type(subclass) is Tagged and subclass.note == "kept"
    weight = got["c"].weight
    assert type(weight) is torch.nn.Parameter and weight.requires_grad
    assert torch.equal(weight, model.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")
def test_script_modules_and_functions_travel():
    model = torch.jit.script(torch.nn.Linear(2, 3))
    x = torch.randn(2)
    assert torch.equal(echo(model)(x), model(x))
    assert torch.equal(rpc.rpc_sync(1, torch.jit.script(twice), (x,)), 2 * x)


def test_a_call_to_oneself_copies():
    x = torch.zeros(100_000)
    assert rpc.rpc_sync(0, torch.Tensor.add_, (x, 1)).sum() == 100_000
    assert not x.any()


def test_more_large_tensors_than_there_are_blocks():
    sent = list(torch.randn(1100, 1 << 14))
    assert torch.equal(torch.stack(echo(sent)), torch.stack(sent))


def last_and_size(x):
    return x[-1].item(), x.numel()


def test_past_two_gibibytes():
    x = torch.empty((1 << 31) + 5, dtype=torch.uint8)
    x[-1] = 77
    assert rpc.rpc_sync(1, last_and_size, (x,)) == (77, x.numel())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_what_cannot_travel_is_refused():
    with pytest.raises(UsageError, match="nested"):
        echo(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    with pytest.raises(UsageError, match="64 dimensions"):
        echo(torch.ones([1] * 65))
    with pytest.raises(UsageError, match="64 GiB"):
        echo(torch.ones(1).expand(1 << 35))
