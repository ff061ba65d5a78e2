"""Version 1 of the format, as others read it and as it was first written."""

import json
import math
import random
import shutil
import struct
from pathlib import Path

import pytest
import torch

from costep import checkpoint
from costep.checkpoint import CheckpointError, PerRank
from tests.checkpoint.support import (
    MANIFEST,
    Trainer,
    assert_close,
    assert_identical,
    on_ranks,
)

# What write_sample() wrote when version 1 was new. Never write it again.
GOLDEN = Path(__file__).parent / "version1"

VALUES = {
    "numbers": [1, -0.0, math.inf, 2**70, True, None],
    "$kinds": ("é", b"\xff", {3}, {4: "four"}),
    "complex": torch.tensor([1 + 2j]),
    "halves": torch.arange(3).bfloat16(),
}


def write_sample(directory):
    def work(rank):
        trainer = Trainer("fused", channels_last=True)
        trainer.state["start"] = trainer.weights()
        trainer.state |= {"values": VALUES, "own": PerRank(float(rank), "mean")}
        trainer.state["apart"] = {"pairs": {4: rank}, "bytes": bytes([rank])}
        trainer.train(3).save(directory)

    on_ranks(2, work)


# What write_spellings() wrote in the spelling of std::to_chars, which costep
# reads but does not write.
SPELLINGS = Path(__file__).parent / "version1_spellings"

_BITS = random.Random(0)
AWKWARD = {
    "round": [
        sign * 10.0**power for power in range(-9, 24) for sign in (1, -1)
    ],
    "edges": [0.0, -0.0, 5e-324, 1.7976931348623157e308, 2.0**63, 1 / 3, 12e4],
    "any": [struct.unpack("<d", _BITS.randbytes(8))[0] for _ in range(400)],
    "whole": [-(2**63), 2**63 - 1, 2**63, 100000, True, False],
    "text": "".join(map(chr, range(128))) + "é\u2028😀",
    '"1e5\\n\n\\': ["100000.0", "\\", '\\"', 1e5, '"content":'],
    "set": {1e5, 1e-4, 0.5, "\n", "\x0b"},
}


def write_spellings(directory):
    def work(_):
        trainer = Trainer("zero_by_element")
        trainer.state |= {"start": trainer.weights(), "awkward": AWKWARD}
        trainer.train(3).save(directory)

    on_ranks(3, work)


def assert_awkward(values):
    assert values == AWKWARD
    # This tells -0.0 from 0.0, and 1.0 from 1.
    assert repr(values | {"set": None}) == repr(AWKWARD | {"set": None})


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("spelling", ["to_chars", "nlohmann"])
def test_each_spelling_loads_and_is_verified(tmp_path, spelling, indent):
    if spelling == "to_chars":
        shutil.copytree(SPELLINGS, tmp_path, dirs_exist_ok=True)
    else:
        write_spellings(tmp_path)
    manifest = tmp_path / MANIFEST
    text = manifest.read_text(encoding="utf-8")
    assert ("1e+05" in text) == (spelling == "to_chars")
    if indent:
        text = json.dumps(json.loads(text), indent=indent)
        manifest.write_text(text)

    trainer, expected = Trainer("torch", seed=1, lr=9.0), Trainer("torch")
    trainer.state |= {"start": None, "awkward": None}
    assert_awkward(trainer.load(tmp_path).state["awkward"])
    expected.net.load_state_dict(trainer.state["start"])
    assert_close(trainer.train(3).weights(), expected.train(6).weights())

    manifest.write_text(text.replace("5e-324", "1e-323"), encoding="utf-8")
    with pytest.raises(CheckpointError, match="checksum is wrong"):
        checkpoint.read(tmp_path)


def test_version_1_still_loads():
    trainer = Trainer("torch", seed=1, lr=9.0)
    trainer.state |= {"values": None, "own": None}
    trainer.load(GOLDEN)
    assert repr(trainer.state["values"]) == repr(VALUES)
    assert trainer.state["own"] == 0.5
    apart = checkpoint.read(GOLDEN, "apart", rank=1)["apart"]
    assert apart == {"pairs": {4: 1}, "bytes": b"\x01"}
    # The first weights are random, and PyTorch may come to draw others.
    expected = Trainer("torch")
    expected.net.load_state_dict(checkpoint.read(GOLDEN, "start")["start"])
    assert_close(trainer.train(3).weights(), expected.train(6).weights())


def test_a_manifest_that_an_editor_has_reformatted_loads(tmp_path):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    text = (tmp_path / MANIFEST).read_text(encoding="utf-8")
    text = json.dumps(json.loads(text), indent=2)
    (tmp_path / MANIFEST).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert checkpoint.read(tmp_path, ["step"]) == {"step": 3}


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
        lambda text: text.replace("-0.0,", "-0,").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["sorted", "whole floats as integers", "UTF-16"],
)
def test_a_manifest_that_a_tool_has_changed_says_so(tmp_path, rewrite):
    text = (GOLDEN / MANIFEST).read_text(encoding="utf-8")
    (tmp_path / MANIFEST).write_bytes(rewrite(text))
    with pytest.raises(CheckpointError, match=f"{MANIFEST}. was edited"):
        checkpoint.read(tmp_path)


@pytest.mark.parametrize("start", [b"[", b'{"checksum":"","content":['])
def test_a_long_manifest_of_junk_is_not_parsed(tmp_path, start):
    (tmp_path / MANIFEST).write_bytes(start + b"0," * 50_000_000)
    with pytest.raises(CheckpointError, match="the limit is 32 MiB"):
        checkpoint.read(tmp_path)
    checkpoint.save({"step": 1}, tmp_path)


def test_a_long_manifest_that_costep_wrote_loads(tmp_path):
    state = {"text": "0123456789" * 3_400_000}
    checkpoint.save(state, tmp_path)
    assert (tmp_path / MANIFEST).stat().st_size > 32 << 20
    assert checkpoint.read(tmp_path) == state


def test_other_libraries_read_it_by_the_specification(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    xxh64 = pytest.importorskip("xxhash").xxh64_hexdigest
    write_sample(tmp_path)
    text = (tmp_path / MANIFEST).read_bytes()
    manifest = json.loads(text)
    covered = text[text.index(b'"content":') + 10 : text.rindex(b"}")]
    assert manifest["checksum"] == xxh64(covered)
    content, files = manifest["content"], {}
    for name, facts in content["files"].items():
        path = tmp_path / f"costep-{content['id']}-{name}.safetensors"
        data = path.read_bytes()
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        assert facts == {"bytes": len(data), "header_checksum": xxh64(header)}
        files[name] = safetensors.load_file(path)

    def tensor_of(node):
        record, runs = node["$tensor"], []
        for piece in record["pieces"]:
            runs.append(files[piece["file"]][piece["key"]].flatten())
            stored = runs[-1].view(torch.uint8).tolist()
            assert xxh64(bytes(stored)) == piece["checksum"]
        flat = torch.cat(runs).view(getattr(torch, record["dtype"]))
        order = record.get("order", range(len(record["shape"])))
        tensor = flat.view([record["shape"][dim] for dim in order])
        return tensor.movedim(list(range(len(order))), list(order))

    def tensors_of(nodes):
        return {name: tensor_of(node) for name, node in nodes.items()}

    state, expected = content["state"], Trainer("torch").train(3)
    assert_close(tensors_of(state["model"]), dict(expected.weights()))
    saved = enumerate(
        map(tensors_of, state["optimizer"]["$optimizer"]["state"])
    )
    assert_close(
        {index: each for index, each in saved if each},
        expected.optimizer.state_dict()["state"],
    )
    for name in ("complex", "halves"):
        assert_identical(tensor_of(state["values"][name]), VALUES[name])
