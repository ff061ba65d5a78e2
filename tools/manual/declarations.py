"""The C++ reference: the public headers without bodies and private parts."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

PARSER = Parser(Language(tree_sitter_cpp.language()))
TYPES = ("class_specifier", "struct_specifier")
# Each header of a folder is listed under the first of these that includes it.
ORDER = "error version optim comm parallel averaging checkpoint elastic rpc"


def reference(include: Path) -> str:
    first = [include / f"costep/{name}.h" for name in ORDER.split()]
    public = dict.fromkeys([*first, *sorted(include.glob("costep/*.h"))])
    seen, parts = set(public), []
    for header in public:
        entries = [
            entry
            for file in (header, *_included(header, include, seen))
            for entry in _entries(_parse(file), "")
        ]
        if entries:
            parts += [f"## `costep/{header.name}`", *entries]
    return "\n\n".join(parts)


def _included(file: Path, include: Path, seen: set[Path]) -> Iterator[Path]:
    for name in re.findall(r'#include "(.+)"', file.read_text()):
        if (other := include / name) not in seen and other.exists():
            seen.add(other)
            if "detail" not in other.parts:
                yield other
            yield from _included(other, include, seen)


def _parse(file: Path) -> Node:
    text = re.sub(r"COSTEP_HOST_DEVICE |.*NOLINTNEXT.*\n", "", file.read_text())
    return PARSER.parse(text.encode()).root_node


def _entries(scope: Node, namespace: str) -> Iterator[str]:
    """One for each comment, with the declarations that directly follow it."""
    for comment, nodes in _paragraphs(scope):
        if nodes[0].type == "namespace_definition":
            name = nodes[0].child_by_field_name("name").text.decode()
            if "detail" not in name:
                body = nodes[0].child_by_field_name("body")
                yield from _entries(body, f"{namespace}{name}::")
        elif comment:
            inner = namespace.removeprefix("costep::")
            names = dict.fromkeys(f"`{inner}{_name(n)}`" for n in nodes)
            code = "\n".join(map(_outline, nodes))
            yield f"### {', '.join(names)}\n\n{comment}\n\n```cpp\n{code}\n```"


def _paragraphs(scope: Node) -> Iterator[tuple[str, list[Node]]]:
    lines: list[str] = []
    nodes: list[Node] = []
    for node in scope.named_children:
        is_comment = node.type == "comment"
        if nodes and (
            is_comment or node.start_point.row > nodes[-1].end_point.row + 1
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
