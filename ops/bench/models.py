"""``python -m ops bench models``: whole models with ops.enable() and ops.fuse, beside eager PyTorch."""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from rich.table import Table
from torch import Tensor, nn

from .._core.atomic import save_json
from .._matmul.accuracy import relative_rms_error
from .._model.enable import disable, enable
from .._model.fuse import fuse
from . import report, selection
from .model_zoo import MODELS, PRODUCT_BOUND
from .timing import synchronize

MODES = ("inference", "training")
SHORTEST_TURN_SECONDS = 0.04


class Contender(NamedTuple):
    is_enabled: bool = False
    is_fused: bool = False
    allows_tf32: bool = False


CONTENDERS = {
    "eager": Contender(),
    "tf32": Contender(allows_tf32=True),
    "enable": Contender(is_enabled=True),
    "fuse": Contender(is_fused=True),
    "both": Contender(is_enabled=True, is_fused=True),
}


class Trial:
    """One model, ready to run as each contender. They share its parameters, inputs and loss."""

    def __init__(
        self, name: str, device: torch.device, batch: int | None = None, autocast: bool = False, compiled: bool = False
    ) -> None:
        torch.manual_seed(0)
        with device:
            self.model, self.inputs, make_loss = MODELS[name](batch) if batch else MODELS[name]()
        self.device, self.autocast = device, autocast
        with torch.no_grad():
            self.loss = make_loss(_output(self.model.eval(), self.inputs))
        fused = fuse(copy.deepcopy(self.model, {id(each): each for each in self.model.parameters()}))
        self._models: list[Any] = [torch.compile(each) if compiled else each for each in (self.model, fused)]

    @contextmanager
    def _running(self, name: str, training: bool) -> Iterator[nn.Module]:
        contender, precision = CONTENDERS[name], torch.backends.cuda.matmul.fp32_precision
        with ExitStack() as stack:
            stack.enter_context(enable() if contender.is_enabled else disable())
            stack.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", precision)
            torch.backends.cuda.matmul.fp32_precision = "tf32" if contender.allows_tf32 else "ieee"
            yield self._models[contender.is_fused].train(training)

    def _step(self, model: nn.Module, inputs: Sequence[Tensor], with_gradients: bool) -> list[Tensor]:
        """The output, then the gradients of the parameters that the loss depends on."""
        with torch.set_grad_enabled(with_gradients):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                out = _output(model, inputs)
            if not with_gradients:
                return [out]
            parameters = [each for each in model.parameters() if each.requires_grad]
            start, gradient = self.loss(out, inputs[0])
            gradient = None if gradient is None else gradient.to(start.dtype)
            gradients = torch.autograd.grad(start, parameters, gradient, allow_unused=True)
        return [out.detach(), *(each for each in gradients if each is not None)]

    def errors(self, contenders: Sequence[str]) -> dict[str, dict[str, float]]:
        """For each mode and contender, the relative RMS error against float64: of the output, and of all gradients."""
        inputs = [x.double() if x.is_floating_point() else x for x in self.inputs]
        exact = self._step(copy.deepcopy(self.model).double().eval(), inputs, True)
        gradient = torch.cat([each.flatten() for each in exact[1:]])
        errors: dict[str, dict[str, float]] = {mode: {} for mode in MODES}
        for name in contenders:
            with self._running(name, training=False) as model:  # no dropout
                errors["inference"][name] = relative_rms_error(self._step(model, self.inputs, False)[0], exact[0])
                found = torch.cat([each.flatten() for each in self._step(model, self.inputs, True)[1:]])
                errors["training"][name] = relative_rms_error(found, gradient)
        return errors

    def milliseconds(self, mode: str, contenders: Sequence[str], rounds: int) -> dict[str, float]:
        """Median wall time, host included. Contenders take turns; the first round warms up and sizes the others."""
        steps = dict.fromkeys(contenders, 1)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + rounds):
            for name in contenders:
                times[name].append(self._seconds(name, mode == "training", steps[name]))
                steps[name] = max(1, round(SHORTEST_TURN_SECONDS / times[name][-1]))
        return {name: 1e3 * statistics.median(seconds[1:]) for name, seconds in times.items()}

    def _seconds(self, name: str, training: bool, steps: int) -> float:
        with self._running(name, training) as model:
            synchronize(self.device)
            start = time.perf_counter()
            for _ in range(steps):
                self._step(model, self.inputs, training)
            synchronize(self.device)
            return (time.perf_counter() - start) / steps


def _output(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    out = model(*inputs)
    return out if isinstance(out, Tensor) else out[0]


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ops bench models", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("names", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(MODELS)}")
    add("--batch", type=selection.positive_int, help="in place of each model's own batch size")
    add("--autocast", action="store_true", help="run under bfloat16 autocast")
    add("--compile", action="store_true", help="run every contender under torch.compile")
    add("--rounds", type=selection.positive_int, default=7, help="turns for each contender (default: 7)")
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--json", type=selection.output_path, metavar="FILE", help="save every figure, after each model")
    add("--chart", type=selection.chart_path, metavar="FILE", help="draw the speed-ups as .png, .svg or .pdf")
    args = parser.parse_args(argv)
    args.names = args.names or [name for name in MODELS if name != "pinn" or not args.compile]
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    if args.compile and "pinn" in args.names:
        parser.error("pinn needs second derivatives, which torch.compile lacks")
    if set(args.names) & set(PRODUCT_BOUND[:5]) and not find_spec("transformers"):
        parser.error(f"{', '.join(PRODUCT_BOUND[:5])} need transformers: pip install transformers")
    return args


def _table(mode: str, results: dict[str, Any]) -> Table:
    others = list(CONTENDERS)[1:]
    title = (
        f"{mode}: eager's ms, speed-ups over it, and the error of the {'gradients' if mode == 'training' else 'output'}"
    )
    checked = ("eager", "tf32", "both")
    table = report.new_table(["model"], ["eager ms", *others, *(f"{name} error" for name in checked)], title)
    speedups = {}
    for model, result in results.items():
        times, errors = result["milliseconds"][mode], result["errors"][mode]
        speedups[model] = [times["eager"] / times[name] for name in others]
        cells = [f"{times['eager']:.3g}", *(f"{x:.2f}x" for x in speedups[model])]
        table.add_row(model, *cells, *(f"{errors[name]:.1e}" for name in checked))
    if speedups.keys() >= set(PRODUCT_BOUND):
        columns = zip(*(speedups[model] for model in PRODUCT_BOUND), strict=True)
        table.add_row("first seven", "", *(f"{statistics.geometric_mean(column):.2f}x" for column in columns))
    return table


def main(argv: list[str]) -> int:
    args = _parse(argv)
    try:
        device = selection.chosen_device(args)
    except ValueError as error:
        selection.refuse(error)
    if device.type == "cuda":
        os.environ["FUSEDOPS_REQUIRE_NATIVE"] = "1"  # a fallback must never be timed as our kernel
    machine, contenders = report.describe_machine(device), list(CONTENDERS)
    settings = {"batch": args.batch, "autocast": args.autocast, "compiled": args.compile}
    results: dict[str, Any] = {}
    try:
        for name in selection.with_progress(args.names, "Timing", len(args.names)):
            trial = Trial(name, device, **settings)
            errors = trial.errors(contenders)
            times = {mode: trial.milliseconds(mode, contenders, args.rounds) for mode in MODES}
            results[name] = {"milliseconds": times, "errors": errors}
            del trial
            if args.json:
                save_json(args.json, {"machine": machine, "settings": settings, "models": results})
    except KeyboardInterrupt:
        return selection.INTERRUPTED
    finally:  # what has been measured is shown, however the run ends
        console = selection.make_console()
        console.print(report.title_of(machine), markup=False)
        console.print(*(_table(mode, results) for mode in MODES if results))
    if args.chart:
        from .chart import draw_models

        draw_models(results, report.title_of(machine), args.chart)
    return 0
