"""Runs the named benchmark, or all of them: `./dev bench [NAME] [ARGS]`."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    names = [file.stem for file in files if "def main(" in file.read_text()]
    if sys.argv[1:] and sys.argv[1] not in names:
        sys.exit(f"no benchmark '{sys.argv[1]}'; there are {', '.join(names)}")
    for name in sys.argv[1:2] or names:
        # A process each, so that none inherits another's threads or heap.
        start = f"from benchmarks.{name} import main; main()"
        if subprocess.call([sys.executable, "-c", start, *sys.argv[2:]]) != 0:
            sys.exit(f"the benchmark '{name}' failed")
