"""ResNet-18, for the benchmarks that train on a GPU. torchvision, which has it too, is no dependency."""

import itertools

import torch
from torch import nn

CLASSES = 1000
CHANNELS = (64, 64, 64, 128, 128, 256, 256, 512, 512)  # before the first block, and after each


def resnet18() -> nn.Module:
    stem = [
        _conv_and_norm(3, CHANNELS[0], kernel_size=7, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
    ]
    blocks = [ResidualBlock(in_channels, out_channels) for in_channels, out_channels in itertools.pairwise(CHANNELS)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], CLASSES)]
    return nn.Sequential(*stem, *blocks, *head)


class ResidualBlock(nn.Module):
    """Two convolutions and a skip connection. A block that doubles the channels halves the image's sides."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.body = nn.Sequential(
            _conv_and_norm(in_channels, out_channels, kernel_size=3, stride=stride),
            nn.ReLU(),
            _conv_and_norm(out_channels, out_channels, kernel_size=3, stride=1),
        )
        self.skip: nn.Module = nn.Identity()
        if stride != 1:
            self.skip = _conv_and_norm(in_channels, out_channels, kernel_size=1, stride=stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


def _conv_and_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride=stride, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    )
