import csv
import json
import struct
import subprocess
import sys
import time
import timeit
from pathlib import Path
from statistics import geometric_mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.tiling.__main__ import main
from ops.tiling.chips import CHIPS, TALLEST_COPY
from ops.tiling.problem import TEMPLATES

from ops.tiling import CubeTiling, Problem, TilingError, chip_named, generate, modelled_cycles, violations

B1 = chip_named("Ascend910B1")
REFERENCE = Problem(1024, 640, 256)
REFERENCE_FLAGS = ["--m", "1024", "--n", "640", "--k", "256"]
LINES = Path(__file__).with_name("vendor_tilings.csv").read_text().splitlines()
VENDOR_ROWS = list(csv.DictReader(line for line in LINES if not line.startswith("#")))
VENDOR_FIELDS = list(VENDOR_ROWS[0])[5:]


def vendor_tiling(row):
    tiling = CubeTiling(**{name: int(row[name]) for name in VENDOR_FIELDS})
    return tiling, Problem(tiling.M, tiling.N, tiling.Ka, template=row["template"])


def test_validator_accepts_every_vendor_tiling():
    assert len(VENDOR_ROWS) == 96
    for row in VENDOR_ROWS:
        assert violations(*vendor_tiling(row), B1) == []


def test_validator_accepts_the_published_float32_tile():
    tiling = CubeTiling(1, 1948, 1280, 24, 24, 1948, 1280, 24, 128, 256, 24, 16, 5, 16, 5)
    assert violations(tiling, Problem(1948, 1280, 24, "float32", transpose_b=True, bias=False), B1) == []
    assert "multiple of 16" in violations(tiling, Problem(1948, 1280, 24, "float32", bias=False), B1)[0]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"usedCoreNum": 3}, "usedCoreNum must be 2"),
        ({"singleCoreM": 16, "usedCoreNum": 64}, "48 vector cores"),
        ({"singleCoreK": 128}, "singleCoreK must be 256"),
        ({"singleCoreN": 0}, "singleCoreN must be positive"),
        ({"isBias": 0}, "isBias must be 1"),
        ({"baseM": 250}, "baseM must be a multiple of 16"),
        ({"dbL0A": 3}, "dbL0A must be 1 or 2"),
        ({"baseK": 80}, "L0A"),
        ({"baseM": 16, "baseN": 256, "baseK": 80}, "L0B"),
        ({"dbL0C": 2}, "L0C"),
        ({"baseM": 16, "baseN": 272, "baseK": 16}, "bias table"),
        ({"depthA1": 12}, "depthA1 must be once or twice"),
        ({"depthA1": 16}, "of L1"),
        ({"stepN": 2}, "stepN must be 1"),
        ({"stepM": 1, "baseK": 16, "stepKa": 8, "stepKb": 6, "depthB1": 6}, "must divide"),
    ],
)
def test_validator_names_the_broken_rule(change, complaint):
    tiling, problem = vendor_tiling(VENDOR_ROWS[2])
    assert complaint in "; ".join(violations(tiling._replace(**change), problem, B1))


def test_never_worse_than_the_vendor_under_the_model():
    ratios = []
    for row in VENDOR_ROWS:
        theirs, problem = vendor_tiling(row)
        base = None if row["fixed_baseM"] == "-1" else (int(row["fixed_baseM"]), int(row["fixed_baseN"]))
        ours = generate(problem, cores=int(row["cores"]), base=base)
        ratios.append(modelled_cycles(ours, problem) / modelled_cycles(theirs, problem))
    print(f"modelled cost, ours / the vendor's: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")
    assert max(ratios) <= 1


def test_reference_problem():
    assert generate(REFERENCE).usedCoreNum > 40
    fixed = generate(REFERENCE, cores=2, base=(256, 128))
    assert (fixed.usedCoreNum, fixed.baseM, fixed.baseN, fixed.shareL0CSize) == (2, 256, 128, 131072)


sizes = st.integers(0, 31).flatmap(lambda bits: st.integers(max(2**bits // 2, 1), max(2**bits - 1, 1)))
dtypes = st.sampled_from(["float16", "bfloat16", "float32"])
problems = st.builds(
    Problem, sizes, sizes, sizes, dtypes, st.booleans(), st.booleans(), st.booleans(), st.sampled_from(TEMPLATES)
)
bases = st.none() | st.sampled_from([(16, 16), (256, 128), (128, 256), (1024, 32), (48, 80)])


@settings(max_examples=500)
@given(problems, st.sampled_from(CHIPS), st.none() | st.integers(1, 40), bases)
def test_blocks_partition_the_output_and_buffers_fit(problem, chip, cores, base):
    t = generate(problem, chip.name, cores=cores, base=base)
    assert t.usedCoreNum <= (cores or chip.vector_cores)
    assert base in (None, (t.baseM, t.baseN))
    assert len(t.to_bytes()) == 200

    blocks = [t.block_of(core) for core in range(t.usedCoreNum)]
    assert all(0 <= rows.start < rows.stop <= t.M and 0 <= cols.start < cols.stop <= t.N for rows, cols in blocks)
    assert sum(len(rows) * len(columns) for rows, columns in blocks) == problem.m * problem.n
    for index, block in enumerate(blocks):
        for other in blocks[:index]:
            assert any(x.stop <= y.start or y.stop <= x.start for x, y in zip(block, other, strict=True))

    line = t.baseK * (4 if problem.dtype == "float32" else 2)
    assert max(t.baseM * t.dbL0A, t.baseN * t.dbL0B) * line <= 65_536
    assert t.baseM * t.baseN * 4 * t.dbL0C <= 131_072
    assert t.baseN * 4 * t.isBias <= 1024
    assert (t.baseM * t.depthA1 + t.baseN * t.depthB1) * line + t.baseN * 4 * t.isBias <= 524_032
    if problem.template == "mdl":
        assert (t.stepKa * t.baseK if problem.transpose_a else t.stepM * t.baseM) <= TALLEST_COPY
        assert (t.stepN * t.baseN if problem.transpose_b else t.stepKb * t.baseK) <= TALLEST_COPY
        # The kernel's last slice may have any shorter K, for which MDL's rules must hold too.
        assert t.stepKa == t.stepKb or max(t.stepKa, t.stepKb) * t.baseK >= problem.k


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8192, 8192, 8192), (2048, 11008, 4096), (16384, 3072, 4096)])
def test_large_products_get_the_vendors_recommended_tile_and_split_on_512_bytes(shape, transpose_b):
    t = generate(Problem(*shape, transpose_b=transpose_b))
    assert (sorted([t.baseM, t.baseN]), t.baseK) == ([128, 256], 64)
    assert (t.dbL0A, t.dbL0B, t.depthA1 // t.stepKa, t.depthB1 // t.stepKb) == (2, 2, 2, 2)
    b_splits = [t.stepKb * t.baseK] if transpose_b else [t.singleCoreN, t.baseN]
    assert all(2 * split % 512 == 0 for split in [t.stepKa * t.baseK, *b_splits])


def test_misalignment_is_charged():
    problem = Problem(4096, 4096, 4096)
    aligned = generate(problem)
    misaligned = aligned._replace(stepKa=5, depthA1=10, stepKb=5, depthB1=10)
    assert violations(misaligned, problem, B1) == []
    assert modelled_cycles(misaligned, problem) > 1.1 * modelled_cycles(aligned, problem)


def test_the_norm_templates_output_is_the_one_of_release_0_1_0():
    problem = Problem(1024, 640, 256, template="norm")
    t = generate(problem, cores=2, base=(256, 128))
    assert t[:18] == (2, 1024, 640, 256, 256, 512, 640, 256, 256, 128, 64, 4, 20, 1, 5, 1, 0, 0)
    assert (t.shareL1Size, modelled_cycles(t, problem)) == (459_264, 159_744)


def test_search_is_quick_and_cached():
    for problem in {vendor_tiling(row)[1] for row in VENDOR_ROWS}:
        assert (
            min(timeit.repeat(lambda p=problem: generate.__wrapped__(p), number=1, repeat=10, timer=time.process_time))
            < 2e-3
        )
    assert generate(REFERENCE) is generate(Problem(1024, 640, 256))


@pytest.mark.parametrize(
    ("soc", "cores"), [("910b2", 48), ("Ascend910B4-1", 40), ("ascend910_9391", 48), ("910_93", 40)]
)
def test_chip_names(soc, cores):
    assert chip_named(soc).vector_cores == cores


@pytest.mark.parametrize("soc", ["Ascend910B", "Ascend310P3", "Ascend950PR_9579", "Ascend910_9599", ""])
def test_other_chips_are_refused(soc):
    with pytest.raises(TilingError, match=r"not supported.*Ascend910B1"):
        generate(REFERENCE, soc)


def test_command_writes_the_vendors_fields(tmp_path):
    command = [sys.executable, "-m", "ops.tiling", *REFERENCE_FLAGS, "--json", "--out", tmp_path / "tiling.bin"]
    fields = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert list(fields) == VENDOR_FIELDS
    assert (
        struct.unpack("<50i", (tmp_path / "tiling.bin").read_bytes()) == tuple(fields.values()) == generate(REFERENCE)
    )


def test_summary_shows_the_grid_and_each_buffer(capsys):
    main([*REFERENCE_FLAGS, "--cores", "2", "--base", "256x128"])
    text = " ".join(capsys.readouterr().out.split())
    assert "2 along M x 1 along N" in text
    assert "L0C 131,072 131,072 100%" in text
    assert all(buffer in text for buffer in ("L0A", "L0B", "L1", "UB", "bias table"))


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--base 256x256", "262,144 bytes of L0C, which holds 131,072"),
        ("--base 16x512", "bias table, which holds 1,024"),
        ("--base 2048x16 --dtype float32", "L0A, which holds 65,536"),
        ("--base 100x128", "multiple of 16"),
        ("--base 0x128", "baseM must be positive"),
        ("--base 256", "such as 256x128"),
        ("--cores 41 --soc 910B3", "from 1 to 40"),
        ("--template basic", "choose from"),
        ("--m 0", "M must be"),
        ("--k 2147483648", "2,147,483,647"),
        ("--out .", "directory"),
    ],
)
def test_impossible_requests_name_the_limit(flags, limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*REFERENCE_FLAGS, *flags.split()])
    assert limit in capsys.readouterr().err
