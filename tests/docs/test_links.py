"""What the manual points to exists, and is public."""

import re

import pytest

from benchmarks import plot
from tests.docs.pages import PAGES, ROOT, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    names = []
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        names.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    repeats = [f"{n}-{i}" for n in names for i in range(1, names.count(n))]
    return {*names, *repeats}


def links(page):
    """The file and the anchor of each link within the project."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r"\]\(([^)]+)\)", text):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    reached, pending = set(), [ROOT / "README.md"]
    while pending:
        if (page := pending.pop()) not in reached:
            reached.add(page)
            pending += [file for file, _ in links(page) if file in PAGES]
    assert set(ROOT.glob("docs/**/*.md")) - reached == set()


def test_pages_and_examples_include_only_public_headers():
    files = [*PAGES, *ROOT.glob("examples/*.cpp"), *ROOT.glob("examples/*.h")]
    public = {header.name for header in ROOT.glob("include/costep/*.h")}
    private = [
        (file.name, header)
        for file in files
        for header in re.findall(
            r'#include [<"]costep/(.+?)[>"]', file.read_text()
        )
        if header not in public
    ]
    assert private == []


def test_the_plots_show_the_current_figures():
    for name, shown in plot.data().items():
        assert plot.digest(shown) in (ROOT / f"docs/{name}.svg").read_text()
    page = plot.PAGE.read_text()
    for points in plot.data()["local-sgd"].values():
        for _, mean, low, high in points:
            assert f"{mean:.2f}% ({low:.2f} to {high:.2f})" in page
