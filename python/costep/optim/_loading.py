"""What a saved state must be, and which options outlast its loading."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from costep import _optim
from costep._errors import UsageError

# The options that torch.optim lacks, with the values that turn them off.
EXTRAS = {
    "max_grad_norm": None,
    "master_weights": False,
    "state_dtype": None,
    "stochastic_rounding": False,
    "reshape": None,
    "normuon": False,
    "ns_precision": None,
}


@dataclass
class Restored:
    """Hides loaded state from PyTorch, which would round it to half."""

    state: dict[str, Any]


def with_kept_options(
    old: dict[str, Any], saved: dict[str, Any], rule: str
) -> dict[str, Any]:
    """A saved group, with what a load leaves of the `old` one.

    `rule` is that of the optimizer's class.
    """
    rule = old.get("rule", rule)
    if saved.get("rule", rule) != rule:
        raise UsageError(
            f"a saved group has the rule {saved['rule']}, but the optimizer's "
            f"has {rule}"
        )
    kept = (*EXTRAS, "normuon_beta", "rule")
    group = {name: old[name] for name in kept if name in old} | saved
    group.pop("state_dtype", None)
    return group | {k: v for k, v in old.items() if k == "state_dtype"}


def check_group_sizes(
    optimizer: torch.optim.Optimizer, saved: StateDict
) -> None:
    """Refuse a saved state whose groups hold other numbers of parameters."""
    ours = [len(group["params"]) for group in optimizer.param_groups]
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    if ours != theirs:
        raise UsageError(
            f"the saved groups hold {theirs} parameters, "
            f"but the optimizer's hold {ours}"
        )


def restore(optimizer: Any, saved: StateDict) -> StateDict:
    """Check a saved state, and lay its tensors out like the parameters."""
    check_group_sizes(optimizer, saved)
    groups, live = [], []
    for old, new in zip(
        optimizer.param_groups, saved["param_groups"], strict=True
    ):
        # Checkpoints of older PyTorch versions lack the newer flags.
        flags = [name for name, value in old.items() if isinstance(value, bool)]
        group: dict[str, Any] = dict.fromkeys(flags, False)
        group |= with_kept_options(old, new, optimizer._rule)
        if group.get("capturable"):  # says how it ran, not what it computed
            group["capturable"] = False
        if group.get("rule", optimizer._rule) == "AdamW":
            group["decoupled_weight_decay"] = True
        groups.append(group)
        # A finished schedule can leave a negative rate that no step will use.
        live.append({**group, "params": old["params"]})
        if "lr" in group and float(group["lr"]) < 0:
            live[-1]["lr"] = 0
    keys = [key for group in groups for key in group["params"]]
    states = [saved["state"].get(key, {}) for key in keys]
    restored = _optim.restore(optimizer._rule, live, states)
    state = dict(saved["state"])
    for key, value in zip(keys, restored, strict=True):
        if key in state:
            state[key] = Restored(value)
    return {**saved, "state": state, "param_groups": groups}
