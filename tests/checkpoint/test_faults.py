"""Damage, mismatches, full disks and failures of one rank."""

import concurrent.futures
import contextlib
import copy
import datetime
import fcntl
import os
import pwd
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from costep import UsageError, checkpoint
from costep.checkpoint import CheckpointError
from tests.checkpoint.support import (
    MANIFEST,
    PENDING,
    Trainer,
    assert_identical,
    file_size_limit,
    groups_of,
    listing,
    on_ranks,
)


def assert_refused(directory, message, change=lambda trainer: None, size=2):
    """The load raises on every rank, and training goes on as if it had not."""

    def work(_):
        trainer, twin = (Trainer("fused", 1).train(1) for _ in range(2))
        state = dict(trainer.state)
        change(trainer)
        with pytest.raises(CheckpointError, match=message):
            trainer.load(directory)
        assert trainer.state["step"] == 1
        trainer.state = state
        assert_identical(trainer.train(4).weights(), twin.train(4).weights())

    on_ranks(size, work)


@pytest.fixture
def saved(tmp_path):
    on_ranks(3, lambda _: Trainer("fused").train(3).save(tmp_path))
    return tmp_path


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": (lambda path: path.unlink(), "No such file|is missing"),
    "emptied": (lambda path: path.write_bytes(b""), "damaged"),
    "cut": (lambda path: os.truncate(path, 100), "damaged"),
    "early bit": (lambda path: flip(path, 60), "damaged.*checksum"),
    "late bit": (lambda path: flip(path, -9), "damaged"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("pattern", [MANIFEST, "*rank2.safetensors"])
def test_damage_is_named(saved, pattern, kind):
    damage, cause = DAMAGE[kind]
    (path,) = saved.glob(pattern)
    damage(path)
    assert_refused(saved, f"{re.escape(path.name)}.*({cause})")
    Trainer("local").train(1).save(saved)  # a new checkpoint can replace it
    assert len(listing(saved)) == 2


def test_a_copy_without_its_manifest_is_not_taken_for_a_new_start(saved):
    (saved / MANIFEST).unlink()
    (saved / "costep-0123456789abcdef.draft").touch()  # of a later, killed save
    before = listing(saved)
    with pytest.raises(UsageError):
        checkpoint.save({"odd": range(2)}, saved)
    assert listing(saved) == before
    with pytest.raises(CheckpointError, match=f"{MANIFEST}.* is missing"):
        checkpoint.exists(saved)


class Witness:
    """Copies a directory in the middle of a save, as a kill would leave it."""

    def __init__(self, directory):
        self.directory, self.files = directory, None

    def state_dict(self):
        self.files = listing(self.directory)
        return {}

    def load_state_dict(self, saved):
        pass


@pytest.mark.parametrize("rank_0", ["is killed", "cleans up"])
def test_an_unfinished_first_save_is_no_checkpoint(tmp_path, rank_0):
    if rank_0 == "is killed":
        witness = Witness(tmp_path / "other")
        checkpoint.save({"witness": witness}, witness.directory)
        for name, data in witness.files.items():
            (tmp_path / name).write_bytes(data)
    else:
        with pytest.raises(UsageError):
            checkpoint.save({"odd": range(2)}, tmp_path)
    # Another rank writes its file before it learns of that.
    late = tmp_path / "costep-0123456789abcdef-rank1.safetensors"
    late.write_text("half")
    assert not checkpoint.exists(tmp_path)
    checkpoint.save({"step": 1}, tmp_path)
    assert checkpoint.exists(tmp_path)
    assert not late.exists()
    assert not (tmp_path / PENDING).exists()


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    checkpoint.save({"a": torch.arange(3.0), "b": [1.5, "x y"]}, tmp_path)
    for path in tmp_path.iterdir():
        for position in range(path.stat().st_size):
            flip(path, position)
            with pytest.raises(CheckpointError, match=re.escape(path.name)):
                checkpoint.read(tmp_path)
            flip(path, position)


def test_a_newer_format_is_neither_read_nor_replaced(saved):
    manifest = saved / MANIFEST
    manifest.write_text(
        manifest.read_text().replace('"version":1', '"version":3')
    )
    before = listing(saved)
    assert_refused(saved, f"{MANIFEST}.*version 3.*upgrade")
    with pytest.raises(CheckpointError, match="version 3"):
        checkpoint.save({"step": 1}, saved)
    assert listing(saved) == before


def model_with(**changes):
    def change(trainer):
        net = trainer.state["model"] = copy.deepcopy(trainer.net)
        for name, value in changes.items():
            setattr(net, name, value)

    return change


def entry(name, make):
    return lambda trainer: trainer.state.update({name: make(trainer.net)})


MISMATCHES = {
    "the model has 'more.weight'": model_with(more=nn.Linear(1, 1)),
    "the checkpoint has 'gain'": model_with(gain=None),
    r"'first.weight' is Float\[4, 5\] here, but Double\[5, 5\]": model_with(
        first=nn.Linear(5, 4)
    ),
    "'first.bias' and 'second.bias' are one tensor": lambda trainer: (
        model_with()(trainer),
        setattr(net := trainer.state["model"], "second", net.first),
    ),
    "size mismatch for shift": model_with(shift=torch.zeros(1)),
    r"'shift' is Long\[5\] here, but Double": model_with(
        shift=torch.zeros(5, dtype=torch.long)
    ),
    "is Adam over 2 parameters here, but AdamW": entry(
        "optimizer", lambda net: torch.optim.Adam(groups_of(net))
    ),
    "1 parameter groups here, but 2": entry(
        "optimizer", lambda net: torch.optim.AdamW(net.parameters())
    ),
    "it is a model here": entry("optimizer", lambda net: net),
    "no entry 'epoch'; it has 'model'": entry("epoch", lambda net: 0),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_on_one_rank_is_named_on_all(saved, message):
    def change(trainer):
        if trainer.rank == 1:
            MISMATCHES[message](trainer)

    assert_refused(saved, message, change)


class Fussy:
    def __init__(self, refuses):
        self.refuses, self.value = refuses, "old"

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, saved):
        self.value = saved["value"]
        if self.refuses and self.value == "new":
            raise KeyError("not this one")


@pytest.mark.parametrize("placement", Trainer.PLACEMENTS)
def test_a_load_that_an_object_refuses_is_undone(tmp_path, placement):
    state = Trainer("torch").train(3).state | {"fussy": {"value": "new"}}
    checkpoint.save(state, tmp_path)

    def work(rank):
        trainer, twin = (Trainer(placement, 1).train(1) for _ in range(2))
        fussy = trainer.state["fussy"] = Fussy(refuses=rank == 1)
        with pytest.raises(CheckpointError, match="not this one") as caught:
            trainer.load(tmp_path)
        assert isinstance(caught.value.__cause__, KeyError) == (rank == 1)
        assert fussy.value == "old"
        assert_identical(trainer.train(4).weights(), twin.train(4).weights())

    on_ranks(2, work)


def test_a_save_that_fails_on_one_rank_fails_on_all(saved):
    before = listing(saved)

    def work(rank):
        with pytest.raises(UsageError, match="'odd' is a range"):
            checkpoint.save({"odd": range(2) if rank else 1}, saved)
        with pytest.raises(CheckpointError, match="need the same path"):
            checkpoint.save({"a": 1}, saved.parent if rank else saved)
        checkpoint.load({"step": 0}, saved)  # the group still works

    on_ranks(2, work)
    assert listing(saved) == before


def save_fails(directory, state, message):
    def work(_):
        with pytest.raises(CheckpointError, match=message):
            checkpoint.save(state, directory)

    return work


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "state",
    [{"a": torch.ones(50_000), "b": torch.ones(9)}, {"text": "x" * 200_000}],
    ids=["tensors", "manifest"],
)
def test_a_write_that_fails_leaves_the_old_checkpoint(saved, size, state):
    before = listing(saved)
    work = save_fails(saved, state, "could not write.*File too large")

    def limited(rank):
        dist.barrier()
        with (
            file_size_limit(100_000) if rank == 0 else contextlib.nullcontext()
        ):
            dist.barrier()
            work(rank)
            dist.barrier()

    on_ranks(size, limited)
    assert listing(saved) == before


def test_a_full_disk_leaves_the_old_checkpoint(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        state = {"a": torch.rand(20_000), "b": torch.rand(20_000)}
        checkpoint.save(state, tmp_path)
        before = listing(tmp_path)
        on_ranks(2, save_fails(tmp_path, state, "No space left on device"))
        assert listing(tmp_path) == before
        # What a killed save has left is removed first, which makes room.
        leftover = tmp_path / "costep-0123456789abcdef-rank0.safetensors"
        leftover.write_bytes(bytes(80_000))
        checkpoint.save({"a": state["a"]}, tmp_path)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_save_removes_only_files_of_its_own(saved):
    stem = "costep-0123456789abcdef"
    theirs = [
        "manifest.json",
        "model.safetensors",
        f"{stem}-rank0.safetensors.bak",
        f"{stem}-best.safetensors",
        "costep-notes.draft",
    ]
    for name in [*theirs, f"{stem}.draft", f"{stem}-rank1-owner0.safetensors"]:
        (saved / name).write_text("mine")
    checkpoint.save({"step": 1}, saved)
    assert listing(saved).keys() == {*theirs, MANIFEST}


def test_paths_that_will_not_do(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(CheckpointError, match="Not a directory"):
            checkpoint.save({}, path)
    for path in ("", f"{tmp_path}/cut\0short"):
        with pytest.raises(UsageError, match="empty, or hold a null"):
            checkpoint.save({}, path)
        with pytest.raises(UsageError, match="empty, or hold a null"):
            checkpoint.exists(path)
    for path in (tmp_path, tmp_path / "none", tmp_path / "file"):
        assert not checkpoint.exists(path)
        with pytest.raises(CheckpointError, match="there is no checkpoint"):
            checkpoint.load({}, path)
    odd = tmp_path / "new" / 'dé "jà\udcff' / ""
    checkpoint.save({"a": 1}, f"{odd}/")
    assert checkpoint.read(odd) == {"a": 1}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    checkpoint.save({"step": 1}, "~/run")
    assert os.listdir(tmp_path) == ["home"]
    assert checkpoint.exists(Path("~/run"))
    state = {"step": 0}
    checkpoint.load(state, "~/run")
    assert state == checkpoint.read("~/run") == {"step": 1}

    user = pwd.getpwuid(os.getuid())
    way = os.path.relpath(tmp_path / "home/run", os.path.realpath(user.pw_dir))
    assert checkpoint.read(f"~{user.pw_name}/{way}") == {"step": 1}
    with pytest.raises(UsageError, match="no known home folder"):
        checkpoint.exists("~no such user/run")


@pytest.mark.parametrize("url", ["s3://b/run", Path("gs://b/run"), "file:///a"])
def test_a_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (checkpoint.save, checkpoint.load):
        with pytest.raises(UsageError, match="is a URL"):
            call({}, url)
    for call in (checkpoint.exists, checkpoint.read):
        with pytest.raises(UsageError, match="is a URL"):
            call(url)
    assert os.listdir(tmp_path) == []
    for name in (f"./{url}", "12:30/run", "./~"):
        checkpoint.save({}, name)
        assert Path(name, MANIFEST).exists()


def test_a_reader_always_finds_a_whole_checkpoint(tmp_path):
    def save(number):
        checkpoint.save({"a": torch.full((99,), number), "b": number}, tmp_path)

    def read(_):
        state = checkpoint.read(tmp_path)
        assert state["a"].tolist() == [state["b"]] * 99

    save(0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(f, i) for i in range(20) for f in (save, read)]
        for job in jobs:
            job.result()
    assert len(listing(tmp_path)) == 2


def test_the_wait_for_another_job_ends(tmp_path):
    def work(_):
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        with pytest.raises(CheckpointError, match="another job"):
            checkpoint.save({}, tmp_path, process_group=group)

    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        on_ranks(2, work)
    finally:
        os.close(descriptor)
