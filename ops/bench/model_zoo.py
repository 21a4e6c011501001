"""The models that `python -m ops bench models` times: public architectures, with random weights.

With random weights and labels, every row of a gradient has about the same size. A trained model's rows span many orders
of magnitude, which is much harder on a float32 kernel, so the losses here are made to give such gradients.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# From the output and the first input: where the backward pass starts, and the gradient there unless it is a scalar.
Loss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]

LOGIT_SPREAD = 5.0  # a standard deviation at which the likeliest of 50,000 tokens gets about a third
RESIDUAL_DECADES = 6


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    make_loss: Callable[[Tensor], Loss]  # from one output of the model


def _regression(out: Tensor) -> Loss:
    """The gradient of a loss that most rows fit almost exactly: their sizes are spread evenly over several decades."""
    shape = (*out.shape[:-1], 1) if out.dim() < 4 else (len(out), 1, *out.shape[2:])
    gradient = torch.randn_like(out).mul_(10 ** (-RESIDUAL_DECADES * torch.rand(shape, device=out.device)))
    return lambda out, _: (out, gradient)


def _next_token(logits: Tensor) -> Loss:
    """The labels follow the model's own distribution, as text follows that of a model trained on it."""
    labels = torch.multinomial(logits.flatten(0, 1).float().softmax(-1), 1).squeeze(1)
    return lambda logits, _: (F.cross_entropy(logits.flatten(0, 1), labels), None)


def _burgers(_: Tensor) -> Loss:
    """The residual of Burgers' equation, which needs second derivatives."""

    def loss(u: Tensor, points: Tensor) -> tuple[Tensor, None]:
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return (u_t + u.squeeze(1) * u_x - 0.01 / torch.pi * u_xx).square().mean(), None

    return loss


def _transformer(model: str, config: str, **options: Any) -> Any:
    kind = getattr(import_module(f"transformers.models.{config.lower()}.modeling_{config.lower()}"), model)
    return kind(getattr(import_module("transformers"), f"{config}Config")(**options))


def _language_model(model: Any, final_norm: nn.Module, batch: int) -> Workload:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach()[torch.randperm(len(head.weight))])  # or each token predicts itself
    nn.init.constant_(final_norm.weight, LOGIT_SPREAD / head.weight.detach().norm(dim=1).mean().item())  # type: ignore[arg-type]
    return Workload(model, (torch.randint(len(head.weight), (batch, 512)),), _next_token)


def bert(batch: int = 32) -> Workload:
    model = _transformer("BertModel", "Bert")
    return Workload(model, (torch.randint(model.config.vocab_size, (batch, 128)),), _regression)


def gpt2(batch: int = 8) -> Workload:
    model = _transformer("GPT2LMHeadModel", "GPT2", use_cache=False)
    return _language_model(model, model.transformer.ln_f, batch)


def llama(batch: int = 4) -> Workload:
    """Eight layers of TinyLlama."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    model = _transformer("LlamaForCausalLM", "Llama", num_hidden_layers=8, use_cache=False, **sizes)
    return _language_model(model, model.model.norm, batch)


def vit(batch: int = 32) -> Workload:
    return Workload(_transformer("ViTModel", "ViT"), (torch.randn(batch, 3, 224, 224),), _regression)


def whisper(batch: int = 4) -> Workload:
    """Whisper-small's encoder."""
    sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
    return Workload(_transformer("WhisperEncoder", "Whisper", **sizes), (torch.randn(batch, 80, 3000),), _regression)


def _layers(widths: list[int], activation: Callable[[int], nn.Module]) -> list[nn.Module]:
    return [each for k, n in pairwise(widths) for each in (nn.Linear(k, n), activation(n))]


class Dlrm(nn.Module):
    """DLRM's two MLPs, with PReLU. The 351 products of embeddings are an input."""

    def __init__(self) -> None:
        super().__init__()
        self.bottom = nn.Sequential(*_layers([13, 512, 256, 128], nn.PReLU))
        self.top = nn.Sequential(*_layers([479, 1024, 1024, 512, 256], nn.PReLU), nn.Linear(256, 1), nn.Sigmoid())

    def forward(self, dense: Tensor, interactions: Tensor) -> Tensor:
        return self.top(torch.cat([self.bottom(dense), interactions], 1))


def dlrm(batch: int = 16384) -> Workload:
    return Workload(Dlrm(), (torch.randn(batch, 13), torch.randn(batch, 351)), _regression)


class Nerf(nn.Module):
    """NeRF's network, on encoded positions and directions."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(*_layers([63, *[256] * 5], lambda _: nn.ReLU()))
        self.second = nn.Sequential(*_layers([256 + 63, *[256] * 3], lambda _: nn.ReLU()))
        self.density, self.features = nn.Linear(256, 1), nn.Linear(256, 256)
        self.colour = nn.Sequential(nn.Linear(256 + 27, 128), nn.ReLU(), nn.Linear(128, 3), nn.Sigmoid())

    def forward(self, position: Tensor, direction: Tensor) -> Tensor:
        hidden = self.second(torch.cat([position, self.first(position)], 1))
        colour = self.colour(torch.cat([self.features(hidden), direction], 1))
        return torch.cat([colour, self.density(hidden)], 1)


def nerf(batch: int = 196608) -> Workload:
    return Workload(Nerf(), (torch.randn(batch, 63).sin(), torch.randn(batch, 27).sin()), _regression)


def pinn(batch: int = 65536) -> Workload:
    model = nn.Sequential(*_layers([2, *[64] * 7], lambda _: nn.Tanh()), nn.Linear(64, 1))
    return Workload(model, (torch.rand(batch, 2).requires_grad_(),), _burgers)


def _convolutions(channels: list[int]) -> list[nn.Module]:
    return [each for k in channels for each in (nn.Conv2d(k, 64, 3, padding=1), nn.PReLU(64))]


class Srvgg(nn.Module):
    """Real-ESRGAN's compact network: 3x3 convolutions and PReLU, enlarging four times."""

    def __init__(self) -> None:
        super().__init__()
        body = _convolutions([3, *[64] * 16])
        self.body = nn.Sequential(*body, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, image: Tensor) -> Tensor:
        return self.body(image) + F.interpolate(image, scale_factor=4)


def srvgg(batch: int = 4) -> Workload:
    return Workload(Srvgg(), (torch.rand(batch, 3, 256, 256),), _regression)


def conv_prelu(batch: int = 128) -> Workload:
    """Four 3x3 convolutions with their PReLUs, in bfloat16 and channels last."""
    form: Any = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model = nn.Sequential(*_convolutions([64] * 4)).to(**form)
    return Workload(model, (torch.randn(batch, 64, 56, 56).to(**form),), _regression)


PRODUCT_BOUND = ["bert", "gpt2", "llama", "vit", "whisper", "dlrm", "nerf"]  # the geometric means are over these
MODELS: dict[str, Callable[..., Workload]] = {
    each.__name__: each for each in (bert, gpt2, llama, vit, whisper, dlrm, nerf, pinn, srvgg, conv_prelu)
}
