"""Runs one benchmark, or all: `./dev bench [--record] [NAME] [ARGS]`.

With --record, tables go into docs/performance.md, whose plots are redrawn.
"""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    if records := "--record" in sys.argv:
        sys.argv.remove("--record")
        os.environ["COSTEP_BENCH_RECORD"] = "1"
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    names = [file.stem for file in files if "def main(" in file.read_text()]
    if sys.argv[1:] and sys.argv[1] not in names:
        sys.exit(f"no benchmark '{sys.argv[1]}'; there are {', '.join(names)}")
    for name in sys.argv[1:2] or names:
        # A process each, so that none inherits another's threads or heap.
        start = f"from benchmarks.{name} import main; main()"
        if subprocess.call([sys.executable, "-c", start, *sys.argv[2:]]) != 0:
            sys.exit(f"the benchmark '{name}' failed")
    if records:
        subprocess.check_call([sys.executable, "-m", "benchmarks.plot"])
