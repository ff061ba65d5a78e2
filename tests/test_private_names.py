"""PyTorch's private names are gathered in one module, and still exist."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch.distributed as dist

import costep
from costep import _torch_private

GATHERED = Path(_torch_private.__file__)
OTHERS = sorted(set(Path(costep.__file__).parent.rglob("*.py")) - {GATHERED})


def private_names(file):
    """Dotted paths into torch that have a private part."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    meanings = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            meanings |= {a.asname or a.name: a.name for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name
                meanings[name] = f"{node.module}.{alias.name}"
    paths = set(meanings.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in meanings and rest.replace(".", "").isidentifier():
                paths.add(f"{meanings[first]}.{rest}")
    return sorted(
        path
        for path in paths
        if path.startswith("torch.") and "._" in path.replace(".__", "")
    )


@pytest.mark.parametrize("name", private_names(GATHERED))
def test_this_pytorch_has(name):
    pkgutil.resolve_name(name)  # which raises if it has moved


def test_this_pytorch_has_the_names_that_are_used_as_text():
    replaced = [_torch_private.WORLD, *_torch_private.DEFAULT_GROUP_GLOBALS]
    assert set(replaced) <= set(vars(dist.distributed_c10d))
    for name in (
        "MAKE_STATE",
        "FLATTEN_STATE",
        "UNFLATTEN_STATE",
        "CLIP_GRADIENTS",
    ):
        pkgutil.resolve_name(":".join(getattr(_torch_private, name)))
    called = {"_get_backend", "_device_types"}
    assert called <= set(dir(dist.ProcessGroup))


def test_no_other_module_uses_one():
    assert len(private_names(GATHERED)) > 10
    assert {f.name: found for f in OTHERS if (found := private_names(f))} == {}
