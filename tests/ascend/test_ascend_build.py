"""setup.py's Ascend branch, with a stand-in for CANN's CMake rules and the real torch-npu wheel.

.ci/ascend.sh unpacks the wheel and names its folder in FUSEDOPS_UNPACKED_TORCH_NPU. Installing it would break
`import torch` on a machine without CANN.
"""

import ctypes
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ascend_emulation import Emulator

from build_support import MissingToolchain, ascend, user_torch
from build_support.job import ROOT, Job, host_compiler
from build_support.user_torch import Torch
from ops._cli import info
from ops._native.ascend import AscendBackend, binding
from ops._native.library import Unavailable

UNPACKED = Path(os.environ.get("FUSEDOPS_UNPACKED_TORCH_NPU", "unset")).absolute()
TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"


def stand_in_toolkit(home, part="tools"):
    rules = home / part / "tikcpp/ascendc_kernel_cmake/ascendc.cmake"
    rules.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("stand_in_toolkit.cmake"), rules)
    return rules


def symbols(library, kind):
    listing = subprocess.check_output(["nm", "-D", "--format=posix", f"--{kind}-only", library], text=True)
    return {words[0].partition("@")[0] for words in map(str.split, listing.splitlines()) if words[1] != "w"}


@pytest.fixture
def toolkit(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.delenv("SOC_VERSION", raising=False)
    monkeypatch.setattr(ascend.shutil, "which", lambda name: name)
    return tmp_path


@pytest.mark.parametrize("part", ["tools", "compiler"])
def test_toolkit_is_found_in_either_layout(toolkit, part):
    with pytest.raises(MissingToolchain, match=r"ASCEND_HOME_PATH is .* holds no ascendc\.cmake"):
        ascend.find_toolchain()
    assert stand_in_toolkit(toolkit, part) == ascend.find_toolchain().rules


def test_what_is_missing_is_named(toolkit, monkeypatch):
    stand_in_toolkit(toolkit)
    monkeypatch.setattr(user_torch, "find_spec", lambda name: None)
    job = Job(toolkit / "build", Torch(toolkit / "torch", "2.13.0"))
    with pytest.raises(MissingToolchain, match=r"torch-npu was not found.*2\.13\.0"):
        ascend.build(ascend.find_toolchain(), job)
    monkeypatch.setenv("SOC_VERSION", "ascend310p3")
    with pytest.raises(MissingToolchain, match="SOC_VERSION: the SoC 'ascend310p3' is not supported"):
        ascend.build(ascend.find_toolchain(), job)


@pytest.mark.parametrize(("soc", "built_for"), [("910b3", "Ascend910B3"), ("910_9363", "Ascend910B1")])
def test_cann_is_given_a_chip_that_it_knows(monkeypatch, soc, built_for):
    monkeypatch.setenv("SOC_VERSION", soc)
    assert ascend._soc_version() == built_for


@pytest.fixture
def machine(monkeypatch):
    """torch-npu sees the chips in `names`, and `loaded` lists the libraries that were opened."""
    npu = SimpleNamespace(names=[], loaded=[], backend=AscendBackend("ascend", "npu", checks_itself=True))
    npu.device_count, npu.get_device_name = npu.names.__len__, lambda device: npu.names[0]
    npu.backend.path, npu.backend.build_record = Path("libfusedops_ascend.so"), {"torch": torch.__version__}
    monkeypatch.setitem(sys.modules, "torch_npu", npu)
    monkeypatch.setattr(torch, "get_device_module", lambda name: npu)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: npu.loaded.append(path) or npu)
    binding.chip_of.cache_clear()
    return npu


def test_a_library_built_for_another_torch_is_not_loaded(machine):
    machine.backend.build_record = {"torch": "2.9.1"}
    with pytest.raises(Unavailable, match=r"built against torch 2\.9\.1.*reinstall"):
        machine.backend.device_count()
    assert not machine.loaded


def test_the_library_is_not_loaded_where_no_npu_is_visible(machine):
    assert info.describe(machine.backend) == "built, not live: torch-npu sees no NPU"
    assert not machine.loaded


@pytest.mark.parametrize(
    ("chip", "cause"), [("Ascend310P3", "'Ascend310P3' is not supported"), ("Ascend910_9363", "cannot launch")]
)
def test_a_chip_that_the_kernels_do_not_run_on_is_named(machine, chip, cause):
    machine.names.append(chip)
    with pytest.raises(Unavailable, match=cause):
        machine.backend.require(torch.device("cpu"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not (UNPACKED / "torch_npu").is_dir():
        pytest.skip("needs the unpacked torch-npu wheel; run .ci/ascend.sh")
    folder = tmp_path_factory.mktemp("ascend")
    stand_in_toolkit(folder / "cann")
    settings = {
        "ASCEND_HOME_PATH": folder / "cann",
        "SOC_VERSION": "ascend910b3",
        "FUSEDOPS_BACKENDS": "ascend",
        "FUSEDOPS_BUILD_DIR": folder / "objects",
        "PYTHONPATH": UNPACKED,
    }
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder]
    # The first build gets as far as the rules and has no compiler to finish with. The second must start afresh.
    assert subprocess.run(command, cwd=ROOT, env=os.environ | settings | {"CXXFLAGS": "-nostdinc++"}).returncode
    assert (folder / "objects/ascend/cmake/runtime.cpp").exists()
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)
    return folder


def test_cann_is_asked_to_compile_every_kernel(built):
    assert (built / "objects/ascend/cmake/requests.txt").read_text().splitlines() == [
        "Ascend910B3 matmul_kernels STATIC matmul_float16 matmul_bfloat16 matmul_float32",
        "matmul_kernels -DHAVE_WORKSPACE -DHAVE_TILING -DASCENDC_DUMP=0",
        "Ascend910B3 elementwise_kernels STATIC elementwise",
        "elementwise_kernels -DASCENDC_DUMP=0",
    ]
    assert json.loads((built / "ops/_build.json").read_text())["ascend"] == {"torch": torch.__version__}


def test_every_symbol_that_the_binding_needs_is_exported(built):
    needed = symbols(built / "ops/libfusedops_ascend.so", "undefined")
    assert any("RunOpApi" in name for name in needed)
    assert any("getCurrentNPUStream" in name for name in needed)
    system = [
        subprocess.check_output([*host_compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libstdc++.so.6", "libgcc_s.so.1", "libc.so.6")
    ]
    torch_npu = UNPACKED / "torch_npu/lib/libtorch_npu.so"
    for library in (torch_npu, TORCH_LIBRARIES / "libtorch_cpu.so", TORCH_LIBRARIES / "libc10.so", *system):
        needed -= symbols(library, "defined")
    assert needed == set()


def run_with_library(built, script, *arguments):
    # The real libtorch_npu.so needs CANN to load. These scripts call none of it, so empty functions do.
    library = built / "ops/libfusedops_ascend.so"
    names = symbols(library, "undefined") & symbols(UNPACKED / "torch_npu/lib/libtorch_npu.so", "defined")
    source = "".join(f'extern "C" void {name}() {{}}\n' for name in names if "npu" in name)
    link = [*host_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", built / "libtorch_npu.so"]
    subprocess.run(link, input=source, text=True, check=True)
    script = f"import ctypes, sys, torch; library = ctypes.CDLL(sys.argv[1])\n{script}"
    environment = os.environ | {"LD_LIBRARY_PATH": str(built)}
    return subprocess.check_output([sys.executable, "-c", script, library, *arguments], env=environment, text=True)


def test_a_launch_allocates_no_device_memory(built):
    launchers = ["aclrtlaunch_fusedops_elementwise", "aclrtlaunch_fusedops_matmul_float16"]
    assert run_with_library(built, "for name in sys.argv[2:]: print(library[name]())", *launchers).split() == ["0", "0"]


def test_the_binding_registers_the_ops_that_the_emulator_stands_in_for(built):
    ops = ["unpacked", "matmul", "elementwise"]
    script = "for name in sys.argv[2:]: print(getattr(torch.ops.fusedops_ascend, name).default._schema)"
    schemas = run_with_library(built, script, *ops)
    for name, schema in zip(ops, schemas.splitlines(), strict=True):
        assert re.findall(r" (\w+)[,)]", schema) == list(inspect.signature(getattr(Emulator, name)).parameters)[1:]
