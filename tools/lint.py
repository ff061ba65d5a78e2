"""Runs the formatters and linters on the given files, or on all of them."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import layers
from tools.layers import ROOT

INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def passes(*command: str | Path) -> bool:
    return subprocess.run(command, check=False).returncode == 0


def closure(source: Path) -> set[Path]:
    """A source file and the project's files that it includes."""
    found, pending = set(), [source]
    while pending:
        file = pending.pop().resolve()
        if file.is_file() and file not in found:
            found.add(file)
            folders = [file.parent, ROOT]
            folders += [ROOT / name for name in ("include", "src", "python")]
            names = INCLUDE.findall(file.read_text())
            pending += [folder / name for name in names for folder in folders]
    return found


def tidy(build: Path, unit: dict[str, str], inputs: set[Path]) -> bool:
    """Runs clang-tidy on a unit, unless the same content has passed before."""
    texts = [file.read_text() for file in sorted(inputs)]
    texts += [unit["command"], (ROOT / ".clang-tidy").read_text()]
    content = "\0".join(sorted(t.replace(str(ROOT), "") for t in texts))
    digest = hashlib.sha256(content.encode()).hexdigest()
    stamp = Path(os.environ["COSTEP_CACHE"], "tidy", digest)
    if stamp.exists():
        return True
    print("clang-tidy", os.path.relpath(unit["file"]), flush=True)
    options = ["--quiet", f"--config-file={ROOT}/.clang-tidy", f"-p={build}"]
    # Conda's compiler searches this folder without being told to.
    options.append(f"--extra-arg=-isystem{sys.prefix}/include")
    result = subprocess.run(
        ["clang-tidy", *options, unit["file"]],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
        return False
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()
    return True


def tidy_all(build: Path, files: list[Path]) -> bool:
    units = json.loads((build / "compile_commands.json").read_text())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(tidy, build, unit, inputs)
            for unit in units
            if unit["file"].endswith((".cpp", ".cxx"))
            and (inputs := closure(Path(unit["file"]))).intersection(files)
        ]
    return all(run.result() for run in runs)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--build", type=Path, help="check, with this build")
    mode.add_argument("--format", action="store_true", help="rewrite")
    parser.add_argument("paths", nargs="*")
    args = parser.parse_args()

    listing = ["git", "ls-files", "-co", "--exclude-standard", *args.paths]
    names = subprocess.check_output(listing, text=True).splitlines()
    files = [ROOT / name for name in names if (ROOT / name).exists()]
    cpp = [f for f in files if f.suffix in (".h", ".cpp", ".inc", ".cu")]
    python = [f for f in files if f.suffix in (".py", ".pyi")]

    results = []
    if args.format:
        if cpp:
            results.append(passes("clang-format", "-i", *cpp))
        if python:
            results.append(passes("ruff", "check", "--fix-only", *python))
            results.append(passes("ruff", "format", *python))
        return all(results)
    for breach in layers.breaches([*cpp, *python]):
        print(breach)
        results.append(False)
    if python:
        results.append(passes("ruff", "format", "--check", *python))
        results.append(passes("ruff", "check", *python))
        results.append(passes("mypy"))
    if cpp:
        results.append(passes("clang-format", "-n", "--Werror", *cpp))
        results.append(tidy_all(args.build, cpp))
    return all(results)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
