"""Feeds damaged and forged checkpoint folders to `load` and `read`."""

import json
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy
import torch

from costep import checkpoint

from . import mutations, processes, samples, training
from .report import Report, Request

_FOLDERS = 5000


def _picture(value: Any) -> Any:
    """Plain data that is equal if the values are."""
    if isinstance(value, checkpoint.PerRank):
        return _picture(value.value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if hasattr(value, "consolidate_state_dict"):
        value.consolidate_state_dict()
    if hasattr(value, "state_dict"):
        return _picture(value.state_dict())
    if isinstance(value, dict):
        return {key: _picture(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_picture, value))
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return value.dtype, value.tolist()
    return value


def _fresh(placement: str) -> tuple[training.Replica, dict[str, Any]]:
    job = training.Replica(placement, ExitStack())
    return job, samples.state_of(job, 0)


def _try(seed: int, saved: Path, folder: Path) -> tuple[str, str]:
    """The kind of change, and the result. It raises if a promise is broken."""
    draw = Random(seed)
    source = draw.choice(samples.PLACEMENTS)
    placement = draw.choice([source, draw.choice(samples.PLACEMENTS[:3])])
    files = {f.name: f.read_bytes() for f in (saved / source).iterdir()}
    change = draw.choice([mutations.damage, *[mutations.forge] * 4])
    change(files, draw)
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)

    with suppress(checkpoint.CheckpointError):
        checkpoint.read(folder, rank=draw.choice([None, 0, 1]))
    job, state = _fresh(placement)
    before = _picture(state)
    try:
        checkpoint.load(state, folder)
    except checkpoint.CheckpointError as error:
        if _picture(state) != before:
            raise AssertionError(
                f"a refusal changed the state: {error}"
            ) from None
        return change.__name__, "refused"
    if change is mutations.damage:
        _, whole = _fresh(placement)
        checkpoint.load(whole, saved / source)
        if _picture(state) != _picture(whole):
            raise AssertionError("damaged values were loaded")
    # Forged values may be refused only when they are used, but must not crash.
    with suppress(Exception):
        job.step(6)
    return change.__name__, "loaded"


def _work(seeds: Sequence[int], saved: Path, _rank: int, folder: Path) -> None:
    warnings.simplefilter("ignore")
    training.join_group(f"file://{folder}/store", 0, 1, 600)
    with (saved / "log").open("a", buffering=1) as log:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, 20)  # ends an endless loop
            try:
                entry = [*_try(seed, saved, folder / "changed"), ""]
            except Exception as error:
                entry = ["", "failed", f"{type(error).__name__}: {error}"]
            print(json.dumps(entry), file=log)
            shutil.rmtree(folder / "changed")


def run(request: Request) -> Report:
    seeds = request.seeds or range(request.share_of(_FOLDERS))
    with tempfile.TemporaryDirectory() as name:
        saved = Path(name)
        samples.save_all(saved)
        log = saved / "log"
        log.touch()
        while len(lines := log.read_text().splitlines()) < len(seeds):
            try:
                processes.run_ranks(
                    partial(_work, seeds[len(lines) :], saved), 1
                )
            except ChildProcessError as error:
                with log.open("a") as file:
                    print(json.dumps(["", "failed", str(error)]), file=file)
    entries = list(map(json.loads, lines))
    counts = Counter((change, result) for change, result, _ in entries)
    report = Report([("change", "loaded", "refused")])
    for change in ("damage", "forge"):
        report.rows.append(
            (change, counts[change, "loaded"], counts[change, "refused"])
        )
    for seed, (_, _, problem) in zip(seeds, entries, strict=True):
        if problem:
            report.failures.append(f"folders --seed {seed}: {problem}")
    return report
