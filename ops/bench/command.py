"""``python -m ops bench``: time the ops beside their peers."""

import argparse
from importlib import import_module
from pathlib import Path

from rich.text import Text

from .._core.atomic import save_json
from . import precompile, report, selection
from .contenders import OURS, PEERS
from .families import family
from .runner import Result, run_case

DEFAULT_PEERS = ["eager", "torch-int4", "layers", "bare"]  # those that need no compiler


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops bench", description="Times the ops beside their peers.")
    selection.add_arguments(parser)
    add = parser.add_argument
    add("--peers", nargs="+", choices=[*PEERS, "all"], default=DEFAULT_PEERS, help="default: %(default)s")
    add("--jobs", type=selection.positive_int, help="compile the peers first, in this many processes")
    add("--compile-only", action="store_true", help="stop once the compilers' caches are filled")
    add("--peak", nargs=2, type=selection.positive_float, metavar=("TB/S", "TFLOP/S"), help="the device's floor")
    add("--json", type=selection.output_path, metavar="FILE", help="save every figure, after each case")
    add("--chart", type=selection.chart_path, metavar="FILE", help="draw the speed-ups as .png, .svg or .pdf")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    if argv[:1] == ["models"]:
        return import_module(".models", __package__).main(argv[1:])
    args = _parse(argv)
    device, cases = selection.resolve(args)
    cases = cases or family("workloads" if device.type != "cpu" else "small")
    peers = [peer for peer in PEERS if peer in args.peers or "all" in args.peers]
    if args.jobs or args.compile_only:
        tasks = precompile.plan_tasks(cases, peers)
        compiling = precompile.compile_all(tasks, device, args.jobs or 1, loads=not args.compile_only)
        for _ in selection.with_progress(compiling, "Compiling", len(tasks)):
            pass
    if args.compile_only:
        return 0

    machine = report.describe_machine(device)
    peak = report.Peak(*args.peak) if args.peak else report.KNOWN_PEAKS.get(machine["device"])
    results: list[Result] = []
    try:
        for case in selection.with_progress(cases, "Timing", len(cases)):
            results.append(run_case(case, peers, device, args.seconds))
            if args.json:
                save_json(args.json, report.as_json(results, machine, peak, len(cases)))
    except KeyboardInterrupt:
        return selection.INTERRUPTED
    finally:  # what has been measured is shown, however the run ends
        _show(results, peers, machine, peak, args.chart)
    return int(any(result.time(OURS) is None for result in results))


def _show(
    results: list[Result], peers: list[str], machine: dict[str, str], peak: report.Peak | None, chart: Path | None
) -> None:
    if not results:
        return
    title = report.title_of(machine)
    console = selection.make_console()
    console.print(Text(title))
    if machine["device"] == "cpu":
        console.print("On the CPU, 'ours' is the ops' PyTorch definition: no kernel of ours runs.")
    for name, members in report.by_family(results).items():
        console.print(*report.results_tables(name, members, [OURS, *peers], peak, console.width))
    console.print(report.summary_table(results), *report.failures(results), sep="\n")
    if "triton" in peers and not any("triton" in result.measurements for result in results):
        console.print("The Triton peer sat out: it needs Triton, a Hopper or newer card, and aligned matmul_prelu.")
    if chart:
        from .chart import draw

        draw(results, title, chart)
