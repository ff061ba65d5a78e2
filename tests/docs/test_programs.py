"""Runs the Python programs of the first two pages, as those launch them.

A program's first line is a comment with its file's name. Each shell line that
names the file is run, in order; a comment after it is text that it must print.
"""

import re
import shlex

import pytest

from tests.docs.pages import ROOT, blocks
from tests.support import free_port, run


@pytest.mark.parametrize("name", ["README.md", "docs/getting-started.md"])
def test_python_programs_train(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / name
    programs = blocks(page, "python")
    assert programs
    shell = "".join(blocks(page, "sh")).splitlines()
    for program in programs:
        file = re.match(r"# (\w+\.py)\n", program)[1]
        (tmp_path / file).write_text(program)
        launches = [line for line in shell if file in line.split()]
        assert launches, f"{name} does not say how to run {file}"
        for line in launches:
            command, _, promised = line.partition("# ")
            # torchrun's default port may be another job's.
            result = run(*shlex.split(command), PET_MASTER_PORT=free_port())
            assert result.returncode == 0, result.stderr
            assert promised in result.stdout
            # An untrained model's loss is about 8.
            assert float(re.search(r"loss (\S+)", result.stdout)[1]) < 0.01
