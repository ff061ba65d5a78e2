"""Reads the manual's Markdown."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """The page's code blocks in one language."""
    found = _BLOCK.findall(page.read_text())
    return [code for label, code in found if label == language]


def programs(page, language):
    """Its blocks that are whole files. Source opens with the file's name."""
    whole = re.compile(r"(#|//) \w+\.(py|cpp)\n|cmake_minimum_required")
    return list(filter(whole.match, blocks(page, language)))


def prose(page):
    """The page without its code blocks."""
    return _BLOCK.sub("", page.read_text())
