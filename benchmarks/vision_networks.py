"""Convolutional networks of the usual kinds in PyTorch, to be exported with random weights."""

# torch.nn's modules give Any.
# mypy: ignore-errors

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, kernel=1, stride=1, groups=1, then=nn.Identity):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, momentum=1),
        then(),
    )


def classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mobilenet():
    """MobileNetV2's layout."""
    layers, channels = [conv(3, 32, 3, 2, then=nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = channels if outputs == 16 else 6 * channels
            steps = (
                conv(channels, wide, then=nn.ReLU6),
                conv(wide, wide, 3, 1 if block else stride, wide, nn.ReLU6),
                conv(wide, outputs),
            )
            layers.append((Residual if block else nn.Sequential)(*steps))
            channels = outputs
    return nn.Sequential(*layers, conv(channels, 1280, then=nn.ReLU6), classifier(1280))


class Excited(nn.Module):
    """Squeeze and excitation."""

    def __init__(self, channels, squeezed):
        super().__init__()
        self.down, self.up = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)

    def forward(self, x):
        return x * self.up(self.down(F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


class GroupedBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.steps = nn.Sequential(
            conv(inputs, outputs, then=nn.ReLU),
            conv(outputs, outputs, 3, stride, outputs // 16, nn.ReLU),
            Excited(outputs, inputs // 4),
            conv(outputs, outputs),
        )

    def forward(self, x):
        return (self.shortcut(x) + self.steps(x)).relu()


def regnet():
    """RegNetY-800MF's layout: convolutions in groups of 16 channels."""
    layers, channels = [conv(3, 32, 3, 2, then=nn.ReLU)], 32
    for outputs, blocks in (64, 1), (144, 3), (320, 8), (784, 2):
        for block in range(blocks):
            layers.append(GroupedBlock(channels, outputs, 1 if block else 2))
            channels = outputs
    return nn.Sequential(*layers, classifier(channels))


class UNet(nn.Module):
    """Each level pools, holds the next one, and joins its result to what it kept."""

    def __init__(self, inputs=3, channels=16, levels=5):
        super().__init__()
        self.before, self.inner = self._pair(inputs, channels), None
        if levels > 1:
            self.inner = UNet(channels, 2 * channels, levels - 1)
            self.up = nn.ConvTranspose2d(2 * channels, channels, 2, 2)
            self.after = self._pair(2 * channels, channels)

    def _pair(self, inputs, outputs):
        return nn.Sequential(*(conv(n, outputs, 3, then=nn.ReLU) for n in (inputs, outputs)))

    def forward(self, x):
        x = self.before(x)
        if self.inner is None:
            return x
        return self.after(torch.cat([x, self.up(self.inner(F.max_pool2d(x, 2)))], 1))


def unet():
    return nn.Sequential(UNet(), nn.Conv2d(16, 2, 1))


def _silu(*arguments):
    return conv(*arguments, then=nn.SiLU)


class CrossStage(nn.Module):
    """Half the channels go through some bottlenecks, and every step's result is joined."""

    def __init__(self, inputs, outputs, blocks=1, kind=nn.Sequential):
        super().__init__()
        half = outputs // 2
        self.first, self.last = _silu(inputs, outputs), _silu((2 + blocks) * half, outputs)
        self.blocks = nn.ModuleList(
            kind(_silu(half, half, 3), _silu(half, half, 3)) for _ in range(blocks)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """YOLOv8n's layout: a backbone, a pyramid of features, and a head at each of three scales."""

    def __init__(self):
        super().__init__()
        self.stem = _silu(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_silu(n // 2, n, 3, 2), CrossStage(n, n, blocks, Residual))
            for n, blocks in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.before_pools, self.after_pools = _silu(256, 128), _silu(512, 256)
        self.ups = nn.ModuleList(CrossStage(3 * n, n) for n in (128, 64))
        self.strides = nn.ModuleList(_silu(n, n, 3, 2) for n in (64, 128))
        self.downs = nn.ModuleList(CrossStage(3 * n, 2 * n) for n in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(_silu(n, wide, 3), _silu(wide, wide, 3), nn.Conv2d(wide, wide, 1))
            for n in (64, 128, 256)
            for wide in (64, 80)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        pools = [self.before_pools(features.pop())]
        for _ in range(3):
            pools.append(F.max_pool2d(pools[-1], 5, 1, 2))
        pyramid = [self.after_pools(torch.cat(pools, 1))]
        for up in self.ups:
            larger = F.interpolate(pyramid[-1], scale_factor=2)
            pyramid.append(up(torch.cat([larger, features.pop()], 1)))
        scales = [pyramid.pop()]
        for stride, down in zip(self.strides, self.downs, strict=True):
            scales.append(down(torch.cat([stride(scales[-1]), pyramid.pop()], 1)))
        found = [head(scales[i // 2]).flatten(2) for i, head in enumerate(self.heads)]
        bins = torch.cat(found[::2], 2).unflatten(1, (4, 16)).softmax(2)
        sides = (bins * torch.arange(16.0)[:, None]).sum(2)
        return torch.cat([sides, torch.cat(found[1::2], 2).sigmoid()], 1)
