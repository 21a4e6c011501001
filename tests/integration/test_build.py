"""setup.py's choices, with a stand-in for nvcc, and what an install carries."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from build_support import MissingToolchain, cuda, user_torch
from build_support.job import ROOT, Job


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, with nothing built, in a folder whose name needs quoting."""
    folder = tmp_path / "my $ources"
    for name in ("ops", "tiling", "backends", "build_support"):
        ignore = shutil.ignore_patterns("*.so", "_build.json", "__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for path in [*ROOT.glob("*.md"), *(ROOT / name for name in ("setup.py", "pyproject.toml", "MANIFEST.in"))]:
        shutil.copy(path, folder)
    return folder


def run(arguments, folder, **settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FUSEDOPS_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=inherited | settings, capture_output=True, text=True)


@pytest.fixture
def broken_toolkits(tmp_path):
    """Every backend's tools are there, and each compiler fails with a message of its own."""
    for name in ("nvcc", "hipcc", "cmake", "make"):
        tool = tmp_path / "tools/bin" / name
        tool.parent.mkdir(parents=True, exist_ok=True)
        tool.write_text(f"#!/bin/sh\necho 'error: {name} is broken' >&2; exit 1\n")
        tool.chmod(0o755)
    rules = tmp_path / "tools/tools/tikcpp/ascendc_kernel_cmake/ascendc.cmake"
    rules.parent.mkdir(parents=True)
    rules.touch()
    homes = dict.fromkeys(["CUDA_HOME", "ROCM_HOME", "ASCEND_HOME_PATH"], str(tmp_path / "tools"))
    return homes | {"CXX": "true", "HIPCXX": "", "PATH": f"{tmp_path}/tools/bin:{os.environ['PATH']}"}


def stand_in_torch(site, backend, version="2.13.0"):
    """The files by which the build knows a torch that is made for the backend's devices."""
    for package in ["torch", *["torch_npu"] * (backend == "ascend")]:
        (site / package).mkdir(parents=True)
        (site / package / "__init__.py").touch()
    facts = {"__version__": version, "cuda": "13.0" * (backend == "cuda"), "hip": "7.0" * (backend == "rocm")}
    (site / "torch/version.py").write_text("\n".join(f"{name} = {value or None!r}" for name, value in facts.items()))
    return str(site)


def test_a_toolchain_for_devices_that_torch_cannot_drive_may_fail(checkout, broken_toolkits, tmp_path):
    site = stand_in_torch(tmp_path / "site", "cpu")
    result = run(["setup.py", "build_ext", "--build-lib", "out"], checkout, PYTHONPATH=site, **broken_toolkits)
    assert result.returncode == 0, result.stderr
    record = json.loads((checkout / "out/ops/_build.json").read_text())
    assert "compiling it failed" in record["cuda"]["problem"]
    assert "hipcc is broken" in record["rocm"]["problem"]
    assert "torch-npu was not found" in record["ascend"]["problem"]


@pytest.mark.parametrize(("backend", "tool"), [("cuda", "nvcc"), ("rocm", "hipcc"), ("ascend", "cmake")])
def test_a_failed_build_for_torchs_own_devices_fails_the_install(checkout, broken_toolkits, tmp_path, backend, tool):
    settings = broken_toolkits | {"PYTHONPATH": stand_in_torch(tmp_path / "site", backend)}
    result = run(["setup.py", "build_ext"], checkout, **settings)
    assert result.returncode != 0 and f"{tool} is broken" in result.stdout + result.stderr
    assert re.search(f"the {backend} backend was not built.*FUSEDOPS_BACKENDS=none", result.stderr)
    assert run(["setup.py", "build_ext"], checkout, FUSEDOPS_BACKENDS="none", **settings).returncode == 0


@pytest.mark.parametrize(
    ("backends", "message"),
    [("cuda", "the cuda backend was not built"), ("rocm", "is broken"), ("cuda,metal", "expected none or some of")],
)
def test_a_requested_backend_must_build(checkout, broken_toolkits, backends, message):
    result = run(["setup.py", "build_ext"], checkout, FUSEDOPS_BACKENDS=backends, **broken_toolkits)
    assert result.returncode != 0 and message in result.stderr


@pytest.mark.parametrize("version", ["2.9.1+rocm6.4", "2.10.0a0+git1234"])
def test_an_old_torch_is_left_alone(checkout, tmp_path, version):
    result = run(["setup.py", "egg_info"], checkout, PYTHONPATH=stand_in_torch(tmp_path / "site", "rocm", version))
    assert result.returncode != 0 and f"needs torch>=2.10, and this environment has {version}" in result.stderr


def test_the_torch_that_torch_npu_needs_is_left_alone_by_a_build_in_another_environment(tmp_path, monkeypatch):
    root = Path(stand_in_torch(tmp_path, "ascend", "2.9.0")) / "torch"
    monkeypatch.setattr(user_torch, "_torch_folder", lambda python: None if python in (None, sys.executable) else root)
    with pytest.raises(SystemExit, match=r"has 2\.9\.0; upgrade torch, torch-npu and CANN together"):
        user_torch.find_torch()


def test_a_wheel_from_the_sdist_runs_from_another_folder(checkout, tmp_path):
    def build(kind, folder):
        script = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path / kind)!r})"
        result = run(["-c", script], folder, FUSEDOPS_BACKENDS="none")
        assert result.returncode == 0, result.stderr
        return next((tmp_path / kind).iterdir())

    with tarfile.open(build("sdist", checkout)) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    sources = next((tmp_path / "unpacked").iterdir())
    assert all((sources / path.relative_to(checkout)).exists() for path in checkout.glob("backends/**/*.*"))
    with zipfile.ZipFile(build("wheel", sources)) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"] == ["ops"]

    script = """
import torch, ops, ops.tiling
from ops.__main__ import main
print(ops.__file__, ops.matmul_prelu(torch.ones(1, 2), -torch.ones(2, 1), None, 0.25).item())
main(["info"])
"""
    result = run(["-c", script], tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert f"{tmp_path}/site/ops/__init__.py -0.5" in result.stdout, result.stderr
    assert "FUSEDOPS_BACKENDS left it out" in result.stdout


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("9.0", [90]), ("7.5 8.0;9.0a+PTX", [80, 90]), ("Ampere;Hopper+PTX", [80, 86, 90]), ("12.0,10.0f", [100, 120])],
)
def test_architecture_lists(listed, expected):
    assert cuda.architectures(listed) == expected


@pytest.mark.parametrize(("listed", "message"), [("7.0 7.5", "8.0 or newer"), ("sm_90", "got 'sm_90'")])
def test_bad_architecture_lists(listed, message):
    with pytest.raises(MissingToolchain, match=message):
        cuda.architectures(listed)


@pytest.mark.parametrize("listed", ["8.0;8.9", "8.0;9.0"])
def test_hopper_sources_are_built_for_hopper_alone(tmp_path, monkeypatch, listed):
    commands = []
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(Job, "add", lambda self, target, inputs, command: commands.append(" ".join(map(str, command))))
    monkeypatch.setattr(Job, "run", lambda self: None)
    cuda.build(Path("nvcc"), Job(tmp_path, user_torch.find_torch()))
    hopper = [command for command in commands if "/hopper/" in command]
    portable = [command for command in commands if "/portable/" in command]
    assert bool(hopper) == ("9.0" in listed)
    assert all(command.count("-gencode") == 1 and "sm_90a" in command for command in hopper)
    assert portable and all("code=sm_80" in command and "code=compute_80" in command for command in portable)


def test_the_users_torch_is_found_from_an_isolated_build(monkeypatch):
    monkeypatch.setattr(user_torch, "find_spec", lambda name: None)
    assert user_torch.find_torch().root == Path(torch.__file__).parent
