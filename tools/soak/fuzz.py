"""Runs libFuzzer on the checkpoint's parsers, starting from real files."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import samples
from .report import Report, Request

_SECONDS = 600
_TARGET = "fuzz_checkpoint"


def _fill(corpus: Path, saved: Path) -> set[str]:
    """Writes the first inputs, and returns the words that manifests use."""
    inputs = [file.read_bytes() for file in saved.glob("*/*.safetensors")]
    words = set()
    for file in saved.glob(f"*/{samples.MANIFEST}"):
        text = file.read_text()
        inputs.append(text.encode())
        words |= set(re.findall(r'"(\$?[a-z_]+\d{0,2})"', text))
        # Small inputs mutate faster, so each entry is also a manifest alone.
        content = json.loads(text)["content"]
        for name, node in content["state"].items():
            inputs.append(
                json.dumps({**content, "state": {name: node}}).encode()
            )
    for number, data in enumerate(inputs):
        (corpus / str(number)).write_bytes(data)
    return words


def run(request: Request) -> Report:
    report = Report([("seed", "inputs", "edges reached", "of")])
    build = ["cmake", "--build", request.build, "--target", _TARGET]
    if subprocess.run(list(map(str, build)), check=False).returncode:
        report.failures.append(
            f"fuzz: cannot build {_TARGET}, which needs Clang"
        )
        return report
    for seed in request.seeds or [1]:
        folder = Path(tempfile.mkdtemp(prefix="fuzz"))
        (folder / "corpus").mkdir()
        samples.save_all(folder / "saved")
        words = _fill(folder / "corpus", folder / "saved")
        entries = (f'"\\"{word}\\""\n' for word in sorted(words))
        (folder / "words").write_text("".join(entries))
        command = [
            str(request.build / "bin" / _TARGET),
            f"-seed={seed}",
            f"-max_total_time={request.share_of(_SECONDS)}",
            "-max_len=16384",
            "-dict=words",
            "corpus",
        ]
        result = subprocess.run(
            command, cwd=folder, capture_output=True, check=False
        )
        log = result.stderr.decode(errors="replace")
        if result.returncode:
            report.failures.append(
                f"fuzz --seed {seed}: the input is in {folder}\n{log[-4000:]}"
            )
            continue
        inputs, reached = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", log)[-1]
        edges = re.findall(r"\((\d+) inline 8-bit counters", log)[0]
        report.rows.append((seed, inputs, reached, edges))
        shutil.rmtree(folder)
    return report
