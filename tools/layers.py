"""Checks that each part of the source uses only the parts below it."""

import ast
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "python/costep"

# The layers that each may include, besides itself and the errors. A layer is a
# folder of src/costep, include/costep or include/costep/detail.
BELOW_ALL = {"base/", "rules/", "kernels/"}
CPP_LAYERS = {
    "base": set(),
    "rules": set(),
    "kernels": {"base/", "rules/"},
    "optim": BELOW_ALL,
    "comm": BELOW_ALL,
    "checkpoint": BELOW_ALL | {"optim/", "comm/"},
    "parallel": BELOW_ALL | {"optim/", "comm/", "checkpoint/"},
    "averaging": BELOW_ALL | {"optim/", "comm/", "checkpoint/", "parallel/"},
    "elastic": BELOW_ALL | {"comm/", "checkpoint/"},
    "rpc": BELOW_ALL | {"optim/", "comm/", "checkpoint/"},
}
PRIVATE_TO_TORCH = r"\b(?:at|c10|autograd)::(?:detail|impl|internal)::\w+"

# A folder of the package may import those before it, and the loose modules.
PYTHON_LAYERS = ["rpc", "optim", "averaging", "checkpoint", "elastic"]
PYTHON_LAYERS += ["integrations"]


def breaches(files: list[Path]) -> Iterator[str]:
    for file in files:
        if file.is_relative_to(PACKAGE):
            yield from _of_python(file)
        else:
            yield from _of_cpp(file)
    modules = {file: _imports(file) for file in PACKAGE.rglob("*.py")}
    try:
        TopologicalSorter(modules).prepare()
    except CycleError as error:
        yield "a cycle of imports: " + ", ".join(map(str, error.args[1]))


def _of_cpp(file: Path) -> Iterator[str]:
    name = file.relative_to(ROOT).as_posix()
    if match := re.match(r"(?:src|include)/costep/(?:detail/)?(\w+)/", name):
        layer, text = match[1], file.read_text()
        used = re.findall(
            r'#include [<"]costep/(?:detail/)?(\w+/|\w+\.h)', text
        )
        allowed = CPP_LAYERS[layer] | {f"{layer}/", "error.h", "base_error.h"}
        for other in sorted(set(used) - allowed):
            yield f"{name}: {layer}/ may not include costep/{other}"
        if file.name != "torch_private.h":
            for private in re.findall(PRIVATE_TO_TORCH, text):
                yield f"{name}: take {private} from base/torch_private.h"


def _of_python(file: Path) -> Iterator[str]:
    layer = file.relative_to(PACKAGE).parts[0]
    if layer in PYTHON_LAYERS:
        above = PYTHON_LAYERS[PYTHON_LAYERS.index(layer) + 1 :]
        for other in _imports(file):
            if other.relative_to(PACKAGE).parts[0] in above:
                yield f"{file}: {layer}/ may not import {other}"


def _imports(file: Path) -> set[Path]:
    """The package's modules that `file` names, inside its functions too."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                found.add(_file_of(name) or _file_of(str(node.module)))
        elif isinstance(node, ast.Import):
            found |= {_file_of(alias.name) for alias in node.names}
    return {each for each in found if each and each.suffix == ".py"} - {file}


def _file_of(module: str) -> Path | None:
    path = PACKAGE.parent.joinpath(*module.split("."))
    files = path / "__init__.py", *map(path.with_suffix, (".py", ".pyi"))
    return next((file for file in files if file.exists()), None)
