"""Each rule against torch.optim, over random options, shapes and layouts."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import costep.optim
from tests.devices import sim
from tests.optim.rules import RULES

pytestmark = pytest.mark.usefixtures("device")


def number(low, high):
    return st.floats(low, high)


def optional(low, high):
    return st.just(0.0) | st.floats(low, high)


FLAG = st.booleans()
DECAY = {"weight_decay": optional(0.01, 0.3)}
EPS = {"eps": number(1e-3, 0.1)}
BETAS = {"betas": st.tuples(optional(0.1, 0.95), number(0.5, 0.999))}
ADAM = {**BETAS, **EPS, **DECAY}
OPTIONS = {
    "SGD": {
        "momentum": optional(0.1, 0.95),
        "dampening": optional(0.1, 0.9),
        "nesterov": FLAG,
        **DECAY,
    },
    "Adam": {**ADAM, "amsgrad": FLAG, "decoupled_weight_decay": FLAG},
    "AdamW": {**ADAM, "amsgrad": FLAG},
    "Adagrad": {
        "lr_decay": optional(0.01, 0.5),
        "initial_accumulator_value": optional(0.1, 2),
        **EPS,
        **DECAY,
    },
    "Adadelta": {"rho": number(0, 1), **EPS, **DECAY},
    "RMSprop": {
        "alpha": number(0.5, 0.99),
        "momentum": optional(0.1, 0.9),
        "centered": FLAG,
        **EPS,
        **DECAY,
    },
    "Rprop": {
        "etas": st.tuples(number(0.1, 0.9), number(1.1, 2)),
        "step_sizes": st.tuples(number(1e-4, 0.02), number(0.02, 1)),
    },
    "ASGD": {
        "lambd": optional(1e-4, 0.1),
        "alpha": number(0.5, 1),
        "t0": number(0, 4),
        "foreach": st.just(False),
        **DECAY,
    },
    "Adamax": ADAM,
    "NAdam": {
        **ADAM,
        "momentum_decay": optional(1e-3, 0.5),
        "decoupled_weight_decay": FLAG,
    },
    "RAdam": {**ADAM, "decoupled_weight_decay": FLAG},
}

# For each dtype: the one that PyTorch computes the answer in, and a tolerance.
# Half types must be right to one unit in the last place.
DTYPES = {
    torch.float64: (torch.float64, 1e-9),
    torch.complex128: (torch.complex128, 1e-9),
    torch.float32: (torch.float32, 2e-5),
    torch.complex64: (torch.complex64, 2e-5),
    torch.bfloat16: (torch.float32, 2**-7),
    torch.float16: (torch.float32, 2**-10),
}


def reversed_in_memory(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


LAYOUTS = {
    "contiguous": lambda x: x,
    "reversed": reversed_in_memory,
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view_as(x),
    "conjugated": lambda x: x.conj().resolve_conj().conj(),
}
LAYOUT = st.sampled_from(list(LAYOUTS))
TENSOR = st.tuples(
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from(list(DTYPES)),
    LAYOUT,
    LAYOUT,
)


def compare(name, options, tensors, steps):
    """Checks each step against PyTorch's step from the same state."""
    params = [
        LAYOUTS[layout](torch.randn(shape, dtype=dtype)).detach()
        for shape, dtype, layout, _ in tensors
    ]
    ours = getattr(costep.optim, name)(params, **options)
    for _ in range(steps):
        wide = [
            p.to(DTYPES[p.dtype][0], copy=True).resolve_conj() for p in params
        ]
        theirs = getattr(torch.optim, name)(wide, **options)
        theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
        for state in theirs.state.values():
            if "mu_product" in state:  # loading has cast it to the dtype
                state["mu_product"] = state["mu_product"].float()
        for param, twin, (*_, layout) in zip(
            params, wide, tensors, strict=True
        ):
            grad = torch.randn(param.shape, dtype=param.dtype)
            param.grad = LAYOUTS[layout](grad)
            twin.grad = grad.to(twin.dtype, copy=True)
        ours.step()
        theirs.step()
        for param, twin in zip(params, wide, strict=True):
            tolerance = DTYPES[param.dtype][1]
            assert_close(
                {"param": param, **ours.state.get(param, {})},
                {"param": twin, **theirs.state.get(twin, {})},
                rtol=tolerance,
                atol=tolerance * (0.1 if twin.dtype != param.dtype else 1),
                check_dtype=False,
                check_device=False,
            )


@pytest.mark.parametrize("name", OPTIONS)
@settings(
    max_examples=4 if sim else 40,  # the simulation is slow
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_random_cases_follow_torch(name, isa, data):
    common = {"lr": number(1e-3, 0.3), "maximize": FLAG}
    options = data.draw(st.fixed_dictionaries({**OPTIONS[name], **common}))
    if options.get("nesterov"):
        options |= {"momentum": options["momentum"] or 0.5, "dampening": 0}
    tensors = data.draw(st.lists(TENSOR, min_size=1, max_size=4))
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    compare(name, options, tensors, steps=7)


def test_every_dense_rule_has_random_options():
    assert {*OPTIONS, "SparseAdam"} == {rule.name for rule in RULES}


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (2, 300, 301)])
def test_layouts_larger_than_one_staged_piece(shape):
    tensors = [(shape, torch.float32, "gaps", "reversed")]
    compare("AdamW", {"lr": 0.1, "eps": 1e-3}, tensors, steps=2)


def test_a_column_is_updated_without_its_neighbours(isa):
    matrix = torch.randn(6, 5)
    expected = matrix.clone()
    grad = torch.randn(1).expand(6)
    expected[:, 2] -= 0.5 * grad
    costep.optim.SGD([matrix[:, 2]], lr=0.5).apply_gradients([grad])
    assert_close(matrix, expected)
