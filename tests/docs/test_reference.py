"""The generated C++ reference has what is public, and nothing else."""

import re

import pytest

from tests.docs.pages import ROOT

pytest.importorskip("tree_sitter_cpp")


@pytest.fixture(scope="module")
def reference():
    from tools.manual.declarations import reference

    return reference(ROOT / "include")


def test_every_public_class_is_there(reference):
    names = set()
    for header in ROOT.glob("include/costep/**/*.h"):
        if "detail" not in header.parts and header.name != "moments.h":
            text = re.sub(
                r"(?s)namespace ((?:\w+::)*detail) \{.*?// namespace \1",
                "",
                header.read_text(),
            )
            names |= set(re.findall(r"(?m)^(?:class|struct) (\w+) [:{]", text))
    assert len(names) > 60
    headings = " ".join(re.findall(r"(?m)^### .*", reference))
    assert names - set(re.findall(r"\w+", headings)) == set()


def test_private_members_and_bodies_are_left_out(reference):
    assert "void unfuse_optimizer(Optimizer& optimizer);" in reference
    assert "private:" not in reference
    code = "".join(re.findall(r"(?s)```cpp\n.*?```", reference))
    assert not re.search(r"(?m)^ +return ", code)
