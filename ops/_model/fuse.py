"""ops.fuse: runs a model's layers on our kernels, each with the activation that follows it."""

from typing import TypeVar

from torch import nn

from .analysis import Survey
from .classes import fused_class
from .layers import NAME
from .stand_in import ALONE, original, sites_of

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Makes the model's layers run on our kernels, with their activations fused, and returns it.

    It works in place: a module that changes takes a subclass of its class, and keeps its parameters, hooks and
    attributes. `fusion_report` says what is fused and why the rest is not.
    """
    survey = Survey("fuse", model)
    for name, module in model.named_modules():
        sites = frozenset(survey.sites[id(module)])
        if not sites <= sites_of(module):
            object.__setattr__(module, "__class__", fused_class(original(type(module)), sites | sites_of(module)))
        if ALONE in sites or id(module) in survey.pairs:
            vars(module)[NAME] = name
    return model
