"""ops.fuse: runs a model's layers and the activations that follow them as single kernels."""

from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from .analysis import Findings
from .classes import can_be_copied, fill_twins, new_instance, original_class
from .pairs import LAYER_TYPES, layer_obstacle

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class FusionReport:
    """By name, the activation of each layer that is fused, and the reason for each that is not."""

    fused: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        lines = [f"fused    {name} + {activation}" for name, activation in self.fused.items()]
        lines += [f"skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines) or "no Linear, Conv1d or Conv2d layers"


def fuse(model: Model) -> Model:
    """The model with each Linear or 1x1 convolution and the activation after it run as one kernel.

    The result shares its parameters and buffers with `model`, which is left as it was, and has the same state_dict.
    `fusion_report` says what is fused and why the rest is not.
    """
    twins = _survey("fuse", model, Findings())
    fill_twins(twins)
    return twins[id(model)][1] if id(model) in twins else model  # type: ignore[return-value]


def fusion_report(model: nn.Module) -> FusionReport:
    """What `fuse` does, or has done, to each Linear, Conv1d and Conv2d of a model."""
    findings = Findings()
    _survey("fusion_report", model, findings)
    fused, skipped = {}, {}
    for name, layer in model.named_modules():
        if layer in findings.fused:
            fused[name] = findings.fused[layer]
        elif isinstance(layer, LAYER_TYPES):
            reason = layer_obstacle(layer) or findings.skipped.get(layer)
            skipped[name] = reason or "no activation that can be fused directly follows it"
    return FusionReport(fused, skipped)


def _survey(caller: str, model: nn.Module, findings: Findings) -> dict[int, tuple[nn.Module, nn.Module]]:
    """By id, each module that gets a twin, and that twin, still empty."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    shared: set[int] = set()
    for module in model.modules():
        if not can_be_copied(module):
            shared.update(map(id, module.modules()))
            reason = "is scripted, compiled or distributed, or holds a function that is tied to a module"
            findings.skip_all(module, f"{type(module).__name__} {reason}")
    return {
        id(module): (module, new_instance(original_class(module), findings.sites_of(module, original_class(module))))
        for module in model.modules()
        if id(module) not in shared
    }
