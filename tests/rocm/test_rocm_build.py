"""How the ROCm build chooses its compiler and targets, and what hipify makes of the shared sources."""

import sys

import pytest

from build_support import BrokenToolchain, MissingToolchain, rocm
from build_support.job import Job
from build_support.user_torch import Torch, find_torch


@pytest.fixture
def old_compiler(tmp_path, monkeypatch):
    """A compiler that knows every target but gfx950, on a machine with no card."""
    compiler = tmp_path / "hipcc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *gfx950*) echo "error: invalid target ID" >&2; exit 1;; esac\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("HIPCXX", str(compiler))
    monkeypatch.delenv("PYTORCH_ROCM_ARCH", raising=False)
    monkeypatch.setattr(rocm, "_installed_cards", tuple)


def test_architecture_lists_keep_what_has_kernels():
    assert rocm.architectures("gfx908;gfx90a:xnack-;gfx1030 gfx942,gfx942") == ("gfx90a:xnack-", "gfx942")
    with pytest.raises(MissingToolchain, match=r"need one of gfx90a .* got 'gfx906'"):
        rocm.architectures("gfx906")


def test_default_targets_are_those_that_compile(old_compiler):
    assert rocm.find_toolchain().targets == ("gfx90a", "gfx942", "gfx1100", "gfx1201")


def test_a_listed_target_must_compile(old_compiler, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx950")
    with pytest.raises(BrokenToolchain, match="cannot compile HIP for gfx950: error: invalid target ID"):
        rocm.find_toolchain()


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("HIPCXX", "no-such-compiler")
    with pytest.raises(MissingToolchain, match="no-such-compiler was not found"):
        rocm.find_toolchain()


def test_amds_pip_packages_work_from_an_isolated_build(tmp_path, monkeypatch):
    # As pip isolates a build: a sitecustomize on PYTHONPATH takes the environment's packages off the path.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.path[:] = [p for p in sys.path if '-packages' not in p]"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in ("hipcc", "rocm_agent_enumerator"):
        (tmp_path / name).write_text(f"#!{sys.executable}\nimport iniconfig\nprint('gfx000 gfx942')\n")
        (tmp_path / name).chmod(0o755)
    for name in ("HIPCXX", "ROCM_HOME", "ROCM_PATH", "PYTORCH_ROCM_ARCH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))  # the scripts lie beside it, and not on PATH
    assert rocm.find_toolchain().targets == ("gfx942",)


def test_the_runtime_of_amds_pip_packages_is_linked_by_its_versioned_name(tmp_path, monkeypatch):
    runtime = tmp_path / "_rocm_sdk_core/lib/libamdhip64.so.7"
    runtime.parent.mkdir(parents=True)
    runtime.touch()
    commands = []
    monkeypatch.setattr(rocm, "hipify", lambda torch, folder: [])
    monkeypatch.setattr(Job, "add", lambda self, target, inputs, command: commands.append(command))
    monkeypatch.setattr(Job, "run", lambda self: None)
    rocm.build(rocm.Toolchain(("hipcc",), ("gfx942",)), Job(tmp_path, Torch(tmp_path / "torch", "2.13.0")))
    assert any(f"-L{tmp_path}" in command for command in commands if command[0] == "hipcc")
    assert (tmp_path / "libamdhip64.so").resolve() == runtime


def test_hipify_is_incremental_and_replaces_stale_files(tmp_path):
    edited, *others = rocm.hipify(find_torch(), tmp_path)
    text, times = edited.read_text(), [path.stat().st_mtime_ns for path in others]
    assert "numeric_hip.cuh" in (tmp_path / "common/pack_hip.cuh").read_text()
    edited.write_text("stale")
    rocm.hipify(find_torch(), tmp_path)
    assert edited.read_text() == text
    assert [path.stat().st_mtime_ns for path in others] == times
