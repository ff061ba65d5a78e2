"""Runs the manual's Python programs, as its pages launch them.

Each shell line that names a program's file is run, in order. A comment after it
is text that it must print. `./dev check-install` builds the C++ programs.
"""

import shlex

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, programs
from tests.support import free_port, run

WITH_PROGRAMS = [page for page in PAGES if programs(page, "python")]


@pytest.mark.parametrize("page", WITH_PROGRAMS, ids=lambda page: page.name)
def test_programs_print_what_is_promised(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = "".join(blocks(page, "sh")).splitlines()
    for program in programs(page, "python"):
        file = program.split()[1]
        (tmp_path / file).write_text(program)
        launches = [line for line in shell if file in line.split()]
        assert launches, f"the page does not say how to run {file}"
        for line in launches:
            command, promised = line.split("# ")
            # torchrun's default port may be another job's.
            result = run(*shlex.split(command), PET_MASTER_PORT=free_port())
            assert result.returncode == 0, result.stderr
            assert promised in result.stdout


def test_each_guide_has_a_program():
    index = (ROOT / "docs/index.md").read_text()
    guides = index.partition("## How to")[2].partition("## ")[0]
    listed = {page for page in PAGES if f"({page.name})" in guides}
    listed -= set(ROOT.glob("docs/reference/*"))
    assert len(listed) > 10
    assert listed - set(WITH_PROGRAMS) == set()
