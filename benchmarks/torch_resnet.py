"""The peer in PyTorch: the same ResNet-20, with its fused learnable fake-quantize operator."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn


class Quantizer(nn.Module):
    """Eight bits with a learned step, set from the first tensor seen."""

    def __init__(self) -> None:
        super().__init__()
        self.scale, self.zero, self.calibrated = nn.Parameter(torch.ones(1)), torch.zeros(1), False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.calibrated:
            self.scale.data.fill_(x.detach().abs().max() / 127)
            self.calibrated = True
        return torch._fake_quantize_learnable_per_tensor_affine(x, self.scale, self.zero, -127, 127)


def quantized(layer: nn.Module, arm: str) -> nn.Module:
    if arm != "float":
        nn.utils.parametrize.register_parametrization(layer, "weight", Quantizer())
    return nn.Sequential(Quantizer(), layer) if arm == "activations" else layer


def conv(inputs: int, outputs: int, size: int, stride: int, arm: str) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(quantized(layer, arm), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, arm: str) -> None:
        super().__init__()
        stride = width // inputs
        self.branch = nn.Sequential(
            conv(inputs, width, 3, stride, arm), nn.ReLU(), conv(width, width, 3, 1, arm)
        )
        self.shortcut = conv(inputs, width, 1, stride, arm) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.shortcut(x) + self.branch(x))


def train_step(arm: str, images: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        conv(3, 16, 3, 1, arm),
        nn.ReLU(),
        *(Block(widths[i], widths[i + 1], arm) for i in range(9)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        quantized(nn.Linear(64, 10), arm),
    )
    x, y = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels)
    # A tiny rate keeps the steps positive for the length of a timing run.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step
