"""Reads AMD code objects: each kernel's resources, and the paths through its machine code."""

import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

WAIT_FOR_GLOBAL_LOADS = r"s_waitcnt .*vmcnt|s_wait_loadcnt"


@dataclass
class Kernel:
    name: str
    resources: dict
    code: str


def llvm(tool, *arguments):
    return subprocess.run([f"llvm-{tool}-22", *arguments], check=True, capture_output=True, text=True).stdout


@cache
def kernels_in(path):
    listing = llvm("objdump", "-d", "--symbolize-operands", "--no-leading-addr", path)
    _, *parts = re.split(r"(?m)^<(_Z\w+)>:$", listing)
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    records = re.split(r"(?m)^  - ", llvm("readelf", "--notes", path))[1:]
    listed = [dict(re.findall(r"(?m)^    \.(\w+): +(\w+)$", record)) for record in records]
    resources = {each["name"]: each for each in listed if "name" in each}
    names = llvm("cxxfilt", *resources).splitlines()
    return [Kernel(name, resources[symbol], code[symbol]) for symbol, name in zip(resources, names, strict=True)]


def prefetches(kernel, load, product):
    """The loads that lead to a product with no barrier between, and any waits for them on any such path."""
    lines = [line.partition("//")[0].strip() for line in kernel.code.splitlines()]
    labels = {line.strip("<>:"): index for index, line in enumerate(lines) if line.endswith(">:")}
    successors, predecessors = defaultdict(list), defaultdict(list)
    for index, line in enumerate(lines[:-1]):
        assert not line.startswith("s_setpc"), "a jump that cannot be followed"
        if re.match("s_c?branch", line):
            successors[index].append(labels[line.split()[-1]])
        if not re.match("s_branch|s_endpgm|s_barrier", line):
            successors[index].append(index + 1)
        for successor in successors[index]:
            predecessors[successor].append(index)

    def matching(pattern):
        return {index for index, line in enumerate(lines) if re.search(pattern, line)}

    before_products = _reachable(matching(product), predecessors)
    loads = matching(load) & before_products
    waits = matching(WAIT_FOR_GLOBAL_LOADS) & before_products & _reachable(loads, successors)
    return [lines[index] for index in loads], [lines[index] for index in waits]


def _reachable(starts, edges):
    seen, pending = set(starts), list(starts)
    while pending:
        fresh = set(edges[pending.pop()]) - seen
        seen |= fresh
        pending += fresh
    return seen


def blocks_per_compute_unit(kernel, architecture):
    """As registers and LDS allow. A CDNA compute unit and an RDNA workgroup processor both have four SIMDs."""
    registers, granule, lds_kib = (512, 8, 64) if architecture.startswith("gfx9") else (1536, 24, 128)
    lds_kib = 160 if architecture == "gfx950" else lds_kib
    facts = {name: int(value) for name, value in kernel.resources.items() if value.isdigit()}
    waves_on_a_simd = registers // (-(-facts["vgpr_count"] // granule) * granule)
    by_registers = 4 * waves_on_a_simd // (facts["max_flat_workgroup_size"] // facts["wavefront_size"])
    return min(by_registers, lds_kib * 1024 // facts["group_segment_fixed_size"])
