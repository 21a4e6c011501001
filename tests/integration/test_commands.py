"""python -m ops info and check."""

import subprocess
import sys

import pytest
from host_backend import serving_cpu

from ops.__main__ import main
from ops._matmul import reference as _definition
from ops._native.backends import BACKENDS, Backend


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "")  # check sets it


def test_info_accounts_for_every_backend():
    output = subprocess.run([sys.executable, "-m", "ops", "info"], capture_output=True, text=True, check=True)
    states = dict(line.split(maxsplit=1) for line in output.stdout.splitlines())
    assert all(states[name].startswith(("live", "not built: ", "built, not live: ")) for name in [*BACKENDS, "cpu"])


@pytest.mark.skipif(BACKENDS["cuda"].path is None, reason="the CUDA backend is not built")
def test_info_shows_plans(capsys):
    assert main(["info", "--problem", "1024x640x257", "--dtype", "float16", "--layout", "kn"]) == 0
    assert "plans for float16 float16 1 1024 640 257 row-unaligned row row plain" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["nothing"], "invalid choice"),
        (["info", "--problem", "8x8"], "expected MxNxK"),
        (["check", "--device", "abacus"], "torch cannot use 'abacus'"),
    ],
)
def test_bad_arguments(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_check_passes(device, capsys):
    assert main(["check", "--device", str(device)]) == 0, capsys.readouterr().out


def test_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(_definition, "widen", lambda x: x.bfloat16().float() if x.element_size() == 4 else x.double())
    assert main(["check", "--device", "cpu"]) == 1
    assert "FAILED  matmul_prelu, float32" in capsys.readouterr().out


def test_check_does_not_pass_a_fallback_off_as_a_kernel(capsys):
    backend = Backend("cuda", "cpu", checks_itself=False)
    backend.path = None
    with serving_cpu(backend):
        assert main(["check", "--device", "cpu"]) == 1
    assert "was not built" in capsys.readouterr().out
