"""Charts of our speed-ups: over each peer for a run of cases, and over eager PyTorch for whole models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .report import by_family
from .runner import Result

MOST_CASE_ROWS = 48
STYLES = {
    "eager": ("eager PyTorch", "o", "#0072b2"),
    "compiled": ("torch.compile", "s", "#e69f00"),
    "triton": ("Triton", "^", "#009e73"),
    "torch-int4": ("PyTorch int4", "D", "#cc79a7"),
    "bare": ("product alone", "|", "#444444"),
}
MODEL_BARS = {"both": ("ops.enable() and ops.fuse", "#0072b2"), "tf32": ("PyTorch with TF32", "#bbbbbb")}


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    """A row for each case, or for each family when cases are many."""
    families = by_family(results)
    one_row_each = len(results) <= MOST_CASE_ROWS
    rows: list[tuple[str, Sequence[Result]]] = []
    for name, members in families.items():
        if one_row_each:
            rows += [(name, []), *((result.case.label, [result]) for result in members)]
        else:
            rows.append((f"{name} ({len(members)} cases)", members))

    figure = Figure(figsize=(9, 1.7 + (0.21 if one_row_each else 0.4) * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, (label, marker, color) in STYLES.items():
        points = [
            (geometric_mean(speedups), row)
            for row, (_, members) in enumerate(rows)
            if (speedups := [speedup for result in members if (speedup := result.speedup(peer))])
        ]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=color, label=label, markeredgewidth=1.5, alpha=0.9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    left, right = axes.get_xlim()
    axes.set_xlim(min(left, 0.8), max(right, 2.1))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("peer's time / ours (right of 1x, ours is faster)" + ("" if one_row_each else ", geometric mean"))
    axes.set_yticks(range(len(rows)), [label for label, _ in rows], fontsize=9, parse_math=False)
    for tick, (_, shown) in zip(axes.get_yticklabels(), rows, strict=True):
        tick.set_fontweight("normal" if shown else "bold")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(color="#e6e6e6")
    axes.tick_params(length=0, which="both")
    axes.spines[:].set_visible(False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    if handles := axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=130)


def draw_models(results: Mapping[str, Any], title: str, path: Path) -> None:
    """A pair of bars for each model and mode, each with its error against float64."""
    figure = Figure(figsize=(10, 1.6 + 0.5 * len(results)), layout="constrained")
    for axes, mode in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("inference", "training"), strict=True):
        for place, (contender, (label, color)) in enumerate(MODEL_BARS.items()):
            times = [result["milliseconds"][mode] for result in results.values()]
            speedups = [each["eager"] / each[contender] for each in times]
            errors = [result["errors"][mode][contender] for result in results.values()]
            rows = [row + 0.4 * place - 0.2 for row in range(len(results))]
            bars = axes.barh(rows, speedups, 0.38, color=color, label=label)
            notes = [f"{speedup:.1f}x, error {error:.0e}" for speedup, error in zip(speedups, errors, strict=True)]
            axes.bar_label(bars, notes, padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=1, zorder=0)
        axes.margins(x=0.4)
        axes.set(title=mode, xlabel="speed-up over eager PyTorch", ylim=(len(results) - 0.4, -0.6))
        axes.set_yticks(range(len(results)), list(results))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
