"""Kills or freezes a rank, and judges what the others do."""

import json
import multiprocessing
import os
import re
import signal
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from costep import checkpoint

from . import fault_job, processes, reference
from .fault_job import TIMEOUT, Notes
from .report import Report, Request
from .training import ON_THE_OWNER, PLACEMENTS
from .trap import STEPS, Plan, plan_of

_RUNS = 200
_AT_ONCE = 6  # most of a run is spent waiting
_GLOO_CONNECTS_IN = 30.0  # what costep gives it at least
_SLACK = 3.0  # seconds, for a busy machine


class Outcome(NamedTuple):
    plan: Plan
    inside: bool
    """Whether the fault came within its phase, and not at the end."""
    slowest: float
    """Seconds from the fault to the last survivor's error."""
    problems: list[str]


def _names(rank: int, error: str) -> bool:
    """Whether the error says that this rank is missing or gone."""
    ranks = rf"(for ranks? (\d+(, | and ))*|of rank |worker){rank}\b"
    return re.search(rf"{ranks}|rank {rank} has left", error) is not None


def _names_cause(plan: Plan, error: str, ranks: list[Notes]) -> bool:
    """It names the victim, or a survivor that gave up on the victim first."""
    if plan.backend in ("gloo", "tiered"):  # Gloo does not say which rank
        cause = r"waited|timed? ?out|closed|reset|refused|has ended|has left"
        return re.search(cause, error, re.IGNORECASE) is not None
    blamed = {plan.victim}
    for _ in ranks:
        blamed |= {
            rank
            for rank, notes in enumerate(ranks)
            for _, text in notes["error"]
            if any(_names(other, text) for other in blamed)
        }
    return any(_names(rank, error) for rank in blamed)


def _limit(plan: Plan) -> float:
    """A death is noticed at once, unless the rank has not yet joined."""
    if plan.signal == signal.SIGKILL and plan.phase != "start-up":
        return _SLACK
    if plan.phase == "start-up" and plan.backend in ("gloo", "tiered"):
        return _GLOO_CONNECTS_IN + _SLACK
    return TIMEOUT + _SLACK


def _judge_survivor(
    plan: Plan, ranks: list[Notes], rank: int, fault: float
) -> Iterator[str]:
    notes = ranks[rank]
    if notes["status"] != [0]:
        status = notes["status"][0]
        yield "hung" if status is None else f"ended with status {status}"
    elif not notes["error"] and plan.phase != "shutdown":
        yield "raised nothing"
    for when, error in notes["error"]:
        if not 0 <= when - fault <= _limit(plan):
            yield f"raised {when - fault:.1f} s after the fault: {error[:300]}"
        elif not _names_cause(plan, error, ranks):
            yield f"did not name the cause: {error[:300]}"
    yield from (f"still holds {held}" for held in notes["held"] if held)


def _judge_steps(plan: Plan, rank: int, notes: Notes) -> Iterator[str]:
    answers = reference.answers(plan.placement, plan.size, STEPS)
    for step, weights in enumerate(notes["weights"]):
        if reference.differs(
            torch.tensor(weights), answers[step].weights[rank]
        ):
            yield f"has wrong weights after step {step}"


def _judge_checkpoint(plan: Plan, folder: Path, saved: int) -> Iterator[str]:
    """Loads it into one process, which gets the mean of the replicas."""
    if not checkpoint.exists(folder):
        if saved >= 0:
            yield "the checkpoint is gone"
        return
    net = reference.model()
    optimizer = torch.optim.AdamW(net.parameters())
    remote = plan.placement == ON_THE_OWNER
    model = [p.data for p in net.parameters()] if remote else net
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "step": 0}
    try:
        checkpoint.load(state, folder)
    except checkpoint.CheckpointError as error:
        yield f"the checkpoint does not load: {error}"
        return
    if state["step"] < saved:
        yield f"the checkpoint is of step {state['step']}, not {saved}"
    answer = reference.answers(plan.placement, plan.size, STEPS)[state["step"]]
    loaded = reference.flat(net.parameters()), reference.moments(optimizer)
    for name, got, replicas in zip(answer._fields, loaded, answer, strict=True):
        if reference.differs(got, replicas.mean(0)):
            yield f"the checkpoint has wrong {name}"
    checkpoint.save(state, folder)
    manifest = json.loads((folder / "costep-checkpoint.json").read_text())
    for name in os.listdir(folder):
        if manifest["content"]["id"] not in name and name[-5:] != ".json":
            yield f"the next save leaves {name}"


def _leftovers(folder: Path, earlier: set[int]) -> Iterator[str]:
    """Sockets and segments without a name end with their processes."""
    for pid in processes.children() - earlier:
        processes.reap(pid)
        yield "a process is left"
    files = [
        *(folder / "scratch").iterdir(),
        *Path("/dev/shm").glob("*costep*"),
    ]
    yield from (f"{file} is left" for file in files)


def soak(seed: int) -> Outcome:
    plan = plan_of(seed)
    processes.adopt_orphans()
    earlier = processes.children()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = fault_job.run(plan, folder, patience=_limit(plan) + 30)
        problems = list(_leftovers(folder, earlier))
        outran = [when for notes in ranks for when in notes["outran"]]
        planned = [when for notes in ranks for when in notes["fault"]]
        fault = min(planned + outran, default=float("inf"))
        if ranks[plan.victim]["status"] != [-plan.signal]:
            problems.append("the fault did not happen")
        for rank, notes in enumerate(ranks):
            found = list(_judge_steps(plan, rank, notes))[:1]
            if rank != plan.victim:
                found += _judge_survivor(plan, ranks, rank, fault)
            problems += (f"rank {rank} {text}" for text in found)
        saved = max((s for notes in ranks for s in notes["saved"]), default=-1)
        problems += _judge_checkpoint(plan, folder / "checkpoint", saved)
        if problems and (output := (folder / "output").read_text()):
            problems.append(f"standard error ends:\n{output[-2000:]}")
    errors = [when - fault for notes in ranks for when, _ in notes["error"]]
    return Outcome(plan, not outran, max(errors, default=0), problems)


def _row(name: str, outcomes: Sequence[Outcome]) -> tuple[object, ...]:
    def slowest(at_once: bool) -> str:
        chosen = (o for o in outcomes if (_limit(o.plan) == _SLACK) == at_once)
        return f"{max((o.slowest for o in chosen), default=0):.2f} s"

    inside = sum(outcome.inside for outcome in outcomes)
    failed = sum(bool(outcome.problems) for outcome in outcomes)
    return name, len(outcomes), inside, slowest(True), slowest(False), failed


def run(request: Request) -> Report:
    seeds = request.seeds or range(request.share_of(_RUNS))
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(_AT_ONCE, context, processes.end_with_parent) as p:
        outcomes = list(p.map(soak, seeds))
    heading = "runs", "mid-phase", "death seen in", "time-out in", "failed"
    report = Report([("placement", *heading)])
    for name in PLACEMENTS:
        if chosen := [o for o in outcomes if o.plan.placement == name]:
            report.rows.append(_row(name, chosen))
    report.rows.append(_row("all", outcomes))
    for seed, outcome in zip(seeds, outcomes, strict=True):
        if outcome.problems:
            lines = [f"faults --seed {seed}: {outcome.plan}", *outcome.problems]
            report.failures.append("\n    ".join(lines))
    return report
