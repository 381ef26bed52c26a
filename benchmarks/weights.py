"""Random weights under which every layer of a stock model shows in its answer."""

import torch
from torch import nn


def reset(model: nn.Module) -> None:
    """transformers draws such small weights that a network's signal fades before its end."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
            module.reset_parameters()


@torch.no_grad()
def open_branches(model: nn.Module) -> None:
    """timm scales each residual branch to nothing at first, which would hide a fault in it."""
    for name, parameter in model.named_parameters():
        if name.endswith(("weight", "gamma")) and parameter.abs().max() < 1e-5:
            parameter.fill_(0.2)


@torch.no_grad()
def vary_channels(model: nn.Module) -> None:
    """Biases start as zeros and scales as ones, which would hide one that is lost or misplaced."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("bias"):
            parameter.add_(torch.empty_like(parameter).uniform_(-0.05, 0.05))
        elif parameter.ndim == 1:
            parameter.mul_(torch.empty_like(parameter).uniform_(0.5, 1.0))


@torch.no_grad()
def calibrate(model: nn.Module, x: torch.Tensor) -> None:
    """Gives batch norms this input's statistics, without which the signal vanishes or overflows."""
    norms = [each for each in model.eval().modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(x)
    model.eval()
