import itertools
import json
import math
from dataclasses import replace

import pytest
import torch

from ops import planner
from ops.bench import command, precompile, report
from ops.bench.case import Case
from ops.bench.contenders import make_inputs
from ops.bench.families import FAMILIES, family
from ops.bench.operation import Variant
from ops.bench.operations import OPERATIONS
from ops.bench.real_data import KINDS
from ops.bench.runner import Measurement, Result, race, run_case
from ops.bench.shapes_file import read_cases
from ops.bench.sweep import random_sweep
from ops.bench.timing import measure

CPU = torch.device("cpu")
BRIEF = 1e-4  # seconds of timing


@pytest.fixture(autouse=True)
def _restore_environment(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")  # as the command does


def assert_all_timed(result):
    assert {name: x.failure for name, x in result.measurements.items() if x.failure} == {}
    assert result.speedup() > 0


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_op_and_its_peers_agree_with_float64(op, device):
    if device.type != "cpu" and not (device.type == "cuda" and torch.version.cuda):
        pytest.skip("only the CUDA backend has a kernel for every op")
    assert_all_timed(run_case(Case(24, 64, 256, op=op, groups=3), ["eager", "torch-int4", "bare"], device, BRIEF))


@pytest.mark.parametrize(
    "options",
    [
        {"way": "training", "dtype": "float32"},
        {"way": "training", "op": "fused_conv1d", "batch": 2},
        {"way": "autocast"},
        {"dtype": "float16", "out": "float32", "layout": "kn"},
        {"dtype": "tf32", "view": "transposed", "batch": 3},
        {"view": "sliced", "clock": "call"},
        {"view": "offset"},
        {"batch": 3, "shared": "a"},
        {"batch": 3, "shared": "b", "out": "float32"},
        {"bias": "false", "way": "training"},
        {"op": "grouped_matmul", "groups": 3, "data": "even"},
    ],
    ids=str,
)
def test_ways_of_calling(options, device):
    assert_all_timed(run_case(Case(33, 20, 17, **options), ["eager", "bare"], device, BRIEF))
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("data", KINDS)
def test_kinds_of_data(data, device):
    case = Case(70, 300, 50, "float32", op="matmul", data=data)
    assert_all_timed(run_case(case, ["eager"], device, BRIEF))
    pairs = [(torch.manual_seed(0), make_inputs(x, CPU))[1] for x in (case, replace(case, data="normal"))]
    assert [x.stride() for x in pairs[0]] == [x.stride() for x in pairs[1]] and not all(map(torch.equal, *pairs))


@pytest.mark.cuda
def test_the_library_plan_is_named():
    with planner.force_plan("library"):
        result = run_case(Case(64, 64, 64), ["eager"], torch.device("cuda:0"), BRIEF)
    assert result.by_library and report.summarize([result])["by_library"] == 1


def test_a_case_too_large_for_memory_fails_alone(capsys):
    assert command.main(["500000x1x500000", "8x8x8", "--dtype", "float32", "--device", "cpu", "--seconds", "1e-4"]) == 1
    assert "allocate" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_triton_peer(dtype):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("the Triton peer needs TMA")
    assert_all_timed(run_case(Case(300, 136, 72, dtype, "kn"), ["triton"], torch.device("cuda:0"), BRIEF))


def spoiled(change):
    def function(a, b):
        out = a @ b
        change(out)
        return out

    return [Variant(function)]


@pytest.mark.parametrize(
    "change", [lambda x: x.mul_(1.05), lambda x: x[7, 7].add_(1), lambda x: x[0, 0].fill_(math.nan), lambda x: x.t_()]
)
def test_a_wrong_result_gets_no_time(change):
    result = race(Case(128, 96, 8, op="matmul"), {"ours": spoiled(change), "eager": [Variant(torch.mm)]}, CPU, BRIEF)
    assert result.time("ours") is None and result.speedup() is None
    assert "wrong result" in result.measurements["ours"].failure
    assert result.time("eager") > 0


def test_sampled_rows_include_the_last(monkeypatch):
    monkeypatch.setattr("ops.bench.accuracy.MOST_CHECKED_ELEMENTS", 64)
    contenders = {"ours": spoiled(lambda x: x[-1].zero_()), "eager": [Variant(torch.mm)]}
    result = race(Case(500, 16, 8, op="matmul"), contenders, CPU, BRIEF)
    assert result.time("ours") is None and result.time("eager") > 0


def test_a_working_variant_stands_for_its_contender():
    variants = [Variant(lambda a, b: b @ b, name="broken"), Variant(torch.mm, name="working")]
    assert (
        race(Case(4, 5, 6, op="matmul"), {"triton": variants}, CPU, BRIEF).measurements["triton"].variant == "working"
    )


def test_contenders_take_turns():
    log = []
    measure([[lambda: log.append("a")], [lambda: log.append("b")]], CPU, False, 1.0)
    assert sum(first != second for first, second in itertools.pairwise(log)) > 20


def test_figures():
    times = {"ours": 200.0, "eager": 500.0, "triton": 300.0, "bare": 100.0}
    result = Result(Case(1, 1, 1), {name: Measurement(time) for name, time in times.items()}, 8e10, 6e7)
    assert result.speedup() == 1.5
    assert report.rates(result, report.Peak(3, 800)) == pytest.approx(
        {"tflops": 400, "gigabytes_per_second": 300, "floor_microseconds": 100, "share_of_floor": 0.5}
    )


def test_families_and_sweep():
    assert len(family("workloads")) == 40
    assert all(case.op in OPERATIONS for name in FAMILIES for case in family(name))
    sweep = random_sweep(200, seed=1)
    assert sweep == random_sweep(200, seed=1) != random_sweep(200, seed=2)
    assert sum(case.n % 4 != 0 for case in sweep) == 100
    assert all(size <= 16384 for case in sweep for size in (case.m // case.groups, case.n, case.k))
    assert max(case.batch for case in sweep) > 2**18 and max(case.groups for case in sweep) > 2**11
    assert {case.shared for case in sweep} == {"none", "a", "b"}
    assert {case.op for case in random_sweep(9, 0, "matmul_int4")} == {"matmul_int4"}
    assert len({(case.dtype, case.layout, case.view) for case in sweep}) == 16


def test_inputs_lie_as_asked():
    a, b, *_ = make_inputs(Case(6, 4, 8, view="sliced"), CPU)
    assert (a.stride(), b.stride()) == ((16, 1), (1, 8))
    assert make_inputs(Case(6, 4, 8, view="offset"), CPU)[0].storage_offset() == 1


def test_each_compilation_is_planned_once():
    case = Case(256, 256, 256, family="")
    tasks = precompile.plan_tasks(
        [case, replace(case, clock="call", family="x"), replace(case, m=8)], ["triton", "compiled"]
    )
    assert tasks == [("compiled", case), ("compiled", replace(case, m=8)), ("triton", case)]


def test_command(tmp_path, capsys):
    shapes, figures, chart = tmp_path / "shapes.csv", tmp_path / "out.json", tmp_path / "out.svg"
    shapes.write_text("family,m,n,k\n[red]$a^$,8,16,4\n")
    options = ["--dtype", "float32", "--device", "cpu", "--seconds", "0.001"]
    assert command.main(["5x6x7", "--csv", str(shapes), "--json", str(figures), "--chart", str(chart), *options]) == 0
    saved = json.loads(figures.read_text())
    assert saved["complete"] and [row["m"] for row in saved["results"]] == [5, 8]
    assert saved["results"][0]["contenders"]["ours"]["error"] < 1e-6
    assert "[red]$a^$" in capsys.readouterr().out and "[red]$a^$" in chart.read_text()


def test_an_interrupted_run_keeps_its_results(tmp_path, monkeypatch, capsys):
    def run_one(case, *rest):
        if case.m == 2:
            raise KeyboardInterrupt
        return run_case(case, *rest)

    monkeypatch.setattr(command, "run_case", run_one)
    assert command.main(["1x8x8", "2x8x8", "--device", "cpu", "--json", str(tmp_path / "out.json")]) == 130
    saved = json.loads((tmp_path / "out.json").read_text())
    assert not saved["complete"] and len(saved["results"]) == 1
    assert "1x8x8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["8x8"], "three sizes"),
        (["99999999999999999999x8x8"], "over 2^38 elements"),
        (["0x8x8"], "m must be at least 1"),
        (["--family", "small", "--dtype", "float16"], "applies to your own shapes"),
        (["8x8x8", "--json", "no/such/folder.json"], "existing folder"),
        (["8x8x8", "--device", "abacus"], "cannot use the device"),
        (["--csv", "missing.csv"], "missing.csv"),
    ],
)
def test_bad_arguments(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(argv)
    assert message in capsys.readouterr().err


def read(tmp_path, text):
    path = tmp_path / "shapes.csv"
    path.write_bytes(text.encode())
    return read_cases(path, Case(1, 1))


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,dtype\n4096,640,13,float16\n",
        "\ufeffM;N;K;DType\r\n4.096;640,0;13;FP16\r\n;;;\r\n",
        'My layers\n\nname, k, n, m, dtype, out\nup, 13, 640.0, "4,096", torch.float16, float16\nTotal,13,640,4096\n',
        "sep=\t\nm\tn\tk\tdtype\t\n4.096E+03\t640\t13\thalf\t\n",
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, text):
    assert read(tmp_path, text) == [Case(4096, 640, 13, "float16")]


def test_other_tools_columns_are_read_or_named(tmp_path, capsys):
    text = "B,M,N,K,bias,dtype,outdtype,scaleAB\n16, 4E+00, 256, 512,False,torch.float16,torch.float32,False\n"
    assert read(tmp_path, text) == [Case(4, 256, 512, "float16", out="float32", batch=16, bias="false")]
    assert capsys.readouterr().err.endswith("ignoring the columns 'scaleAB'\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.5,2,3", "m must be a positive whole number"),
        ("6.55E+04,2,3", "m must be a positive whole number"),
        ("1,2.000,3", "could be 2 or 2000"),
        ("1,,3", "n is empty"),
        ("1,2,0", "k must be at least 1"),
        ("1,2,3,int8", "dtype must be one of"),
        ("4,096,2,3,float16", "5 cells"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        read(tmp_path, f"m,n,k,dtype\n1,2,3\n{row}\n")
