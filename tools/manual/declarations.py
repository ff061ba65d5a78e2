"""The C++ reference: the public headers without bodies and private parts."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_cpp.language()))
# A forward declaration, or a deduction guide.
NO_NAME = re.compile(r"^(template <.*>\s+)?(class|struct) \w+;?$|^\w+\(")
TYPES = ("class_specifier", "struct_specifier")
# The files whose declarations each public header brings, besides its own.
CONTRACT = ["rules/rule.h", "rules/tensor_rule.h"]
BRINGS = {
    "optim": ["optim/*.h", "rules/*.h"],
    **{
        name: [f"{name}/*.h"]
        for name in [
            "comm",
            "parallel",
            "averaging",
            "checkpoint",
            "elastic",
            "rpc",
        ]
    },
    "error": ["base_error.h"],
    "custom_rule": CONTRACT,
    **{name: [] for name in ("sync_batch_norm", "torch_adapter", "nccl")},
}


def reference(include: Path) -> str:
    folder, parts = include / "costep", []
    apart = {folder / name for name in (*CONTRACT, "rules/moments.h")}
    for name, patterns in BRINGS.items():
        files = [folder / f"{name}.h"]
        for pattern in patterns:
            found = set(folder.glob(pattern))
            files += sorted(found - apart if "*" in pattern else found)
        parts.append(f"## `costep/{name}.h`")
        parts += [e for file in files for e in _entries(_parse(file), "")]
    return "\n\n".join(parts)


def _parse(file: Path) -> Node:
    text = re.sub(r"COSTEP_HOST_DEVICE |.*NOLINTNEXT.*\n", "", file.read_text())
    return PARSER.parse(text.encode()).root_node


def _entries(scope: Node, namespace: str) -> Iterator[str]:
    """One for each comment, with the declarations that directly follow it."""
    for comment, nodes in _paragraphs(scope):
        if nodes[0].type == "namespace_definition":
            name = nodes[0].child_by_field_name("name").text.decode()
            if "detail" not in name and f"{namespace}{name}".startswith(
                "costep"
            ):
                body = nodes[0].child_by_field_name("body")
                yield from _entries(body, f"{namespace}{name}::")
        elif comment or not NO_NAME.search(nodes[0].text.decode()):
            inner = namespace.removeprefix("costep::")
            names = dict.fromkeys(f"`{inner}{_name(n)}`" for n in nodes)
            code = "\n".join(map(_outline, nodes))
            yield f"### {', '.join(names)}\n\n{comment}\n\n```cpp\n{code}\n```"


def _paragraphs(scope: Node) -> Iterator[tuple[str, list[Node]]]:
    lines: list[str] = []
    nodes: list[Node] = []
    for node in scope.named_children:
        if node.type.startswith("preproc"):
            continue
        is_comment = node.type == "comment"
        if nodes and (
            is_comment
            or node.start_point.row > nodes[-1].end_point.row + 1
            or "namespace_definition" in (node.type, nodes[0].type)
        ):
            yield "\n".join(lines), nodes
            lines, nodes = [], []
        if not is_comment:
            nodes.append(node)
        elif node.text.startswith(b"///"):
            lines.append(node.text.decode()[4:])
    if nodes:
        yield "\n".join(lines), nodes


def _name(node: Node) -> str:
    if node.type == "template_declaration":
        return _name(node.named_children[-1])
    field = node.child_by_field_name
    inner = field("name") or field("declarator")
    if node.type.endswith("_declarator") and not inner:  # a reference
        inner = node.named_children[0]
    if inner:
        return _name(inner)
    text = node.text.decode()
    return re.sub(r"TORCH_MODULE\((\w+).*", r"\1", text)


def _outline(node: Node) -> str:
    text, kept, start = node.text, [], 0
    for begin, end, instead in _cuts(node):
        kept += [text[start : begin - node.start_byte].rstrip(), instead]
        start = end - node.start_byte
    code = b"".join([*kept, text[start:]]).decode()
    return textwrap.dedent(code) + ";" * (not code.endswith((";", "\n")))


def _cuts(node: Node) -> Iterator[tuple[int, int, bytes]]:
    """The ranges to leave out, in order, with what stands in their place."""
    if node.type == "function_definition":
        hidden = ("field_initializer_list", "compound_statement")
        if parts := [n for n in node.children if n.type in hidden]:
            yield parts[0].start_byte, node.end_byte, b";"
        return
    is_private = False
    for child in node.children:
        if child.type == "access_specifier" and node.parent.type in TYPES:
            is_private = child.text == b"private"
            is_private &= node.type == "field_declaration_list"
        if is_private and child.type != "}":
            yield child.start_byte, child.end_byte, b""
        else:
            yield from _cuts(child)
