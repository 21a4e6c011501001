import json
from pathlib import Path

import pytest
import torch

import ops
from ops import planner, tuning
from ops.tuning import command, file

VERSION_1 = Path(__file__).parents[1] / "data" / "tuning-v1.json"
H100 = file.Identity("NVIDIA H100 80GB HBM3", 90, 132)
ENTRY = file.Entry("bfloat16 bfloat16 1 48 4096 4096 row col row plain", "hopper_128x256 multicast=2 swizzle=8")


@pytest.fixture
def pins(monkeypatch):
    """A stand-in for the card and its planner. Gives the list of what gets pinned."""
    pinned = []
    monkeypatch.setattr(file.Identity, "of", lambda device: H100)
    monkeypatch.setattr(planner, "candidate_plans", lambda *_: [planner.Candidate(ENTRY.plan, 1.0, 0)])
    monkeypatch.setattr(planner, "pin_plan", lambda *arguments: pinned.append(arguments))
    return pinned


def test_version_1_loads(pins):
    assert tuning.load(VERSION_1, 0) == 1
    assert pins == [(0, *ENTRY)]


def test_retired_plans_are_left_out_with_one_notice(tmp_path, pins):
    retired = [file.Entry(ENTRY.signature.replace(" 48 ", f" {m} "), "retired_kernel") for m in (8, 512)]
    file.write(tmp_path / "plans.json", H100, [retired[0], ENTRY, retired[1]])
    with pytest.warns(RuntimeWarning, match="lacks 2 of the 3 plans.*retired_kernel") as notices:
        assert tuning.load(tmp_path / "plans.json", 0) == 1
    assert len(notices) == 1 and pins == [(0, *ENTRY)]


def test_a_later_entry_replaces_its_bucket(tmp_path):
    same, other = (file.Entry(ENTRY.signature.replace(" 48 ", f" {m} "), "portable") for m in (64, 65))
    file.write(tmp_path / "plans.json", H100, [ENTRY, same, other])
    assert file.read(tmp_path / "plans.json") == (H100, [same, other])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("H100", "H200", "was tuned on NVIDIA H200"),
        ("132", "114", "114 multiprocessors"),
        ('"version": 1', '"version": 2', "has version 2"),
        ("fusedops-tuning", "other", "not a tuning file"),
        ('"capability": 90', '"capability": "90"', "damaged"),
        ('"plan":', '"plna":', "'plan' is missing"),
        ("1 48 4096", "1 48 4097", "holds another problem"),
        ("\n }\n}", "", "damaged"),
    ],
)
def test_a_bad_file_is_refused_whole(tmp_path, pins, old, new, message):
    (tmp_path / "plans.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        tuning.load(tmp_path / "plans.json", 0)
    assert pins == []


@pytest.mark.parametrize("content", [b"", b"[]", b"null", b"\x80\x81\x82"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "plans.json").write_bytes(content)
    with pytest.raises(ValueError, match="not a tuning file"):
        file.read(tmp_path / "plans.json")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_disk(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError("no space left")

    file.write(tmp_path / "plans.json", H100, [ENTRY])
    monkeypatch.setattr(Path, "write_text", fill_disk)
    with pytest.raises(OSError, match="no space"):
        file.write(tmp_path / "plans.json", H100, [])
    assert file.read(tmp_path / "plans.json") == (H100, [ENTRY])
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("argv", "message"), [([], "nothing to tune"), (["8x8", "--op", "tanh"], "no plans"), (["8x8x8"], "NVIDIA GPU")]
)
def test_what_cannot_be_tuned(argv, message, capsys, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")  # as the command does
    with pytest.raises(SystemExit, match="2"):
        command.main([*argv, "--device", "cpu"])
    assert message in capsys.readouterr().err


@pytest.mark.cuda
def test_tune_then_load(tmp_path):
    path, figures = tmp_path / "plans.json", tmp_path / "figures.json"
    options = ["--op", "matmul", "--layout", "kn", "--seconds", "0.001", "--file", str(path), "--json", str(figures)]
    assert command.main(["64x64x64", *options]) == command.main(["200x512x1024", *options]) == 0
    identity, (_, entry) = file.read(path)
    rival = list(json.loads(figures.read_text())["results"][0]["plans"])[-1]
    file.write(path, identity, [entry._replace(plan=rival)])
    a, b = torch.ones(136, 1024, device="cuda").bfloat16(), torch.ones(1024, 512, device="cuda").bfloat16()
    try:
        tuning.load(path)
        assert (ops.matmul(a, b) == 1024).all()
        assert planner.last_plan()[1] == rival
    finally:
        tuning.unload()
