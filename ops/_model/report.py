"""ops.fusion_report: what runs on our kernels in a model as it now stands, and why the rest does not."""

from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import nn

from .._core.compat import parameter
from .._elementwise.prelu import has_kernel
from .._mlp.spec import MAX_WIDTH
from . import classes, layers
from .analysis import Pair, Survey, is_layer, layer_obstacle
from .stand_in import ALONE, original, sites_of

_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "linear"}
_ATTENTION_AND_CELLS = (nn.MultiheadAttention, nn.Bilinear, nn.RNNCellBase)
_NO_LAYER = "it follows no layer that can be fused"
_NO_ACTIVATION = "no activation that can be fused directly follows it"
_NOT_YET = "ops.fuse has not been called on it"


@dataclass(frozen=True)
class FusionReport:
    """By name, the activation of each layer that is fused or "alone", and the reason for each module that is not."""

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        partners = {name: text if text.startswith("alone") else f"+ {text}" for name, text in self.fused.items()}
        lines = [f"fused    {name or '(model)'} {text}" for name, text in partners.items()]
        lines += [f"skipped  {name or '(model)'}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join([*lines, *self.notes]) or "no matrix products and no PReLUs"


def fusion_report(model: nn.Module) -> FusionReport:
    """Which of a model's products and PReLUs are fused, on its present device and in its present mode."""
    survey, report = Survey("fusion_report", model), FusionReport()
    encoders = [each for each in model.modules() if _has_fast_path(each)]
    bypassed = {id(layer): each.training for each in encoders for layer in each.modules()}
    pairs = {key: pair for key, pair in survey.pairs.items() if pair.site in sites_of(pair.owner)}
    absorbed = {id(pair.activation) for pair in pairs.values()}
    left_for_enable = 0
    for name, module in model.named_modules():
        if is_layer(module) or (isinstance(module, nn.PReLU) and id(module) not in absorbed):
            is_fused, text = _describe(module, pairs.get(id(module)), survey)
        elif isinstance(module, nn.RNNBase):
            is_fused, text = False, "its products run inside cuDNN"
        elif _multiplies(module):
            is_fused, text = False, "it multiplies matrices in its own code"
        else:
            continue
        if is_fused and bypassed.get(id(module)):
            text += " (but not on PyTorch's fast path, in eval mode without gradients)"
        elif is_fused and id(module) in bypassed:
            is_fused, text = False, "in eval mode without gradients, PyTorch's fast path does not call it"
        (report.fused if is_fused else report.skipped)[name] = text
        left_for_enable += not is_fused and (isinstance(module, nn.Linear) or _multiplies(module))

    weights = [each for each in model.parameters() if layers.is_plain(each)]
    if left_for_enable and any(each.dtype is torch.float32 for each in weights):
        report.notes.append(f"On a GPU, ops.enable() also reaches the float32 products of {left_for_enable} skipped.")
    if report.fused and any(each.is_cuda for each in weights):
        report.notes.append(f"Linear layers in a row, each of up to {MAX_WIDTH} outputs, share a kernel.")
        report.notes.append("Calls so small that the host is the limit run as written where that is quicker.")
    if report.fused and weights and all(each.is_cpu and not has_kernel(each) for each in weights):
        report.notes.append("The model is on the CPU, which has no kernels of ours: there it runs as written.")
    return report


def _describe(module: Any, pair: Pair | None, survey: Survey) -> tuple[bool, str]:
    """Whether the layer or PReLU runs on our kernels, and with which activation, or why not."""
    if pair:
        return _describe_pair(module, pair)
    may_run_alone = ALONE in survey.sites[id(module)]
    if may_run_alone and ALONE not in sites_of(module):
        return False, _NOT_YET
    obstacle = None if isinstance(module, nn.PReLU) else layer_obstacle(module) or survey.reasons.get(id(module))
    obstacle = _NOT_YET if id(module) in survey.pairs else obstacle
    if may_run_alone and has_kernel(module.weight):
        return True, f"alone ({obstacle})" if obstacle else "alone"
    reason = obstacle or (_NO_LAYER if isinstance(module, nn.PReLU) else _NO_ACTIVATION)
    if may_run_alone:
        return False, f"{reason}, and alone it gains nothing on {module.weight.device.type}"
    weight = layers.kernel_weight(module) if layers.rank_of(module) == 2 else None
    if weight is not None and weight.dtype is not torch.float32:
        return False, f"{reason}, and alone it gains nothing in {weight.dtype}"
    return False, obstacle or survey.obstacle_to_subclassing(module) or reason


def _describe_pair(layer: Any, pair: Pair) -> tuple[bool, str]:
    activation, alpha, _ = pair.epilogue
    if layers.rank_of(layer) == 2:
        is_vector = alpha is not None and alpha.numel() > 1
        return True, pair.label + " (on 2-D inputs, where the slopes run along its outputs)" * is_vector
    if layers.is_pointwise(layer) and not layers.is_left_to_cudnn(layer):
        return True, pair.label
    if activation != "prelu":
        return False, "with this many channels, cuDNN's TF32 product is faster"
    if not has_kernel(weight := parameter(layer, "weight")):
        return False, f"moving its bias into its {pair.label} gains nothing on {weight.device.type}"
    return True, f"{pair.label} (bias and activation in one pass; the convolution stays PyTorch's)"


def _has_fast_path(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.TransformerEncoderLayer)
        and module.self_attn.batch_first
        and bool(module.activation_relu_or_gelu)
        and torch.backends.mha.get_fastpath_enabled()
    )


def _multiplies(module: nn.Module) -> bool:
    """Whether a method of the module calls a product itself."""
    codes = [classes.code_of(function) for function in classes.functions_of(original(type(module)))]
    names = {name for code in codes for name in classes.names_in(code) if not hasattr(module, name)}
    return isinstance(module, _ATTENTION_AND_CELLS) or bool(names & _PRODUCTS) or any(map(_has_matmul_operator, codes))


@cache
def _has_matmul_operator(code: CodeType) -> bool:
    return any(x.argrepr == "@" or x.opname == "BINARY_MATRIX_MULTIPLY" for x in classes.instructions_of(code))
