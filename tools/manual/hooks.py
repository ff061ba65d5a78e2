"""What MkDocs adds to the manual's Markdown.

It fills in the C++ reference, and gives each source file that a page links to a
page of its own, so that the same links work in a checkout and on the site.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from tools.manual.declarations import reference

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"\]\((\.\./[^)#]+)\)")
LANGUAGES = {".py": "python", ".sh": "sh", ".h": "cpp", ".cpp": "cpp"}


def _outside(link: str, page: Path) -> Path | None:
    target = (page.parent / link).resolve()
    return None if target.is_relative_to(DOCS) else target


def _page_of(source: Path) -> str:
    return f"source/{'-'.join(source.relative_to(ROOT).parts)}.md"


def _listing(source: Path) -> str:
    files = sorted(source.glob("*.*")) if source.is_dir() else [source]
    parts = [f"---\nsearch: {{exclude: true}}\n---\n# {source.name}"]
    for file in files:
        language = LANGUAGES.get(file.suffix, "text")
        parts.append(f"## `{file.relative_to(ROOT)}`")
        parts.append(f"```{language}\n{file.read_text()}```")
    return "\n\n".join(parts)


def on_files(files: Files, config: Any) -> Files:
    sources = {
        source
        for page in DOCS.rglob("*.md")
        for link in LINK.findall(page.read_text())
        if (source := _outside(link, page))
    }
    for source in sorted(sources):
        name, text = _page_of(source), _listing(source)
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    path = DOCS / page.file.src_uri

    def relink(match: re.Match[str]) -> str:
        if source := _outside(match[1], path):
            return f"]({os.path.relpath(DOCS / _page_of(source), path.parent)})"
        return match[0]

    if "<!-- declarations -->" in markdown:
        markdown += reference(ROOT / "include")
    return LINK.sub(relink, markdown)
