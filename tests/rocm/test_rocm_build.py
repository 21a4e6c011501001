"""How the ROCm build chooses its compiler and targets, and what hipify makes of the shared sources."""

import pytest

from build_support import MissingToolchain, rocm
from build_support.user_torch import find_torch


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
    with pytest.raises(MissingToolchain, match="cannot compile HIP for gfx950: error: invalid target ID"):
        rocm.find_toolchain()


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("HIPCXX", "no-such-compiler")
    with pytest.raises(MissingToolchain, match="no-such-compiler was not found"):
        rocm.find_toolchain()


def test_hipify_is_incremental_and_replaces_stale_files(tmp_path):
    edited, *others = rocm.hipify(find_torch(), tmp_path)
    text, times = edited.read_text(), [path.stat().st_mtime_ns for path in others]
    assert "numeric_hip.cuh" in (tmp_path / "common/pack_hip.cuh").read_text()
    edited.write_text("stale")
    rocm.hipify(find_torch(), tmp_path)
    assert edited.read_text() == text
    assert [path.stat().st_mtime_ns for path in others] == times
