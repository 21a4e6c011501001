"""python -m ops check, as an owner of an NPU would run it, in emulation and on smaller problems."""

import re

import pytest

from ops.__main__ import main
from ops._cli import check, speed
from ops.bench.case import Case


@pytest.fixture
def report(emulator, monkeypatch, capsys):
    monkeypatch.setattr(speed, "CASES", [Case(8, 16, 8, op="matmul_gated_silu"), Case(8, 8, op="tanh")])
    return lambda: (main(["check", "--device", "cpu"]), capsys.readouterr().out.splitlines())


def test_it_ends_with_a_table_of_times(report):
    status, lines = report()
    assert status == 0, lines
    assert lines[-4:-2] == ["| problem | ours, us | PyTorch, us | speed-up | plan |", "|---|--:|--:|--:|---|"]
    for case, line in zip(speed.CASES, lines[-2:], strict=True):
        assert re.fullmatch(rf"\| {case.label} \| [\d.]+ \| [\d.]+ \| [\d.]+x \|  \|", line)


def test_a_wrong_result_is_not_timed_and_fails_it(report, emulator, monkeypatch):
    monkeypatch.setattr(check, "checks", lambda device: [])
    emulator.elementwise = lambda x, y, out, *_: out.zero_()
    status, lines = report()
    assert status == 1 and "FAILED: wrong result" in lines[-1]
