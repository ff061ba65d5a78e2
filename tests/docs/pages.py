"""Reads the manual's Markdown."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """The page's code blocks in one language."""
    found = _BLOCK.findall(page.read_text())
    return [code for label, code in found if label == language]


def prose(page):
    """The page without its code blocks."""
    return _BLOCK.sub("", page.read_text())
