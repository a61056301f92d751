"""The two architectures of `benchmarks.models` that timm, torchvision and transformers lack: DCNv2 and YOLO."""

from typing import Any

import torch
from torch import nn
from torchvision.ops import deform_conv2d, nms

IOU, SCORE = 0.5, 0.25
BINS = 8
"""YOLO predicts each side of a box as a distribution over this many distances."""


class _DeformConv(torch.autograd.Function):
    """torchvision's deformable convolution, which the TorchScript exporter writes as ONNX's `DeformConv`."""

    @staticmethod
    def forward(_: Any, x: Any, weight: Any, offset: Any, bias: Any, mask: Any, stride: int) -> torch.Tensor:
        return deform_conv2d(x, offset, weight, bias, stride, padding=1, mask=mask)

    @staticmethod
    def symbolic(g: Any, x: Any, weight: Any, offset: Any, bias: Any, mask: Any, stride: int) -> Any:
        return g.op("DeformConv", x, weight, offset, bias, mask, strides_i=[stride] * 2, pads_i=[1] * 4)


class Dcn(nn.Conv2d):
    """A 3 x 3 modulated deformable convolution, with the convolution that predicts its offsets and its mask."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, channels, 3, stride, padding=1)
        self.offsets = nn.Conv2d(channels, 27, 3, stride, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        offset, mask = self.offsets(x).split([18, 9], dim=1)
        return _DeformConv.apply(x, self.weight, offset, self.bias, mask.sigmoid(), self.stride[0])


def with_dcn(resnet: nn.Module) -> nn.Module:
    """Makes the 3 x 3 convolutions of a ResNet's last three stages deformable, as detectors do."""
    for block in (*resnet.layer2, *resnet.layer3, *resnet.layer4):
        block.conv2 = Dcn(block.conv2.in_channels, block.conv2.stride[0])
    return resnet


class _Nms(torch.autograd.Function):
    """ONNX's `NonMaxSuppression`, which returns the image, class and box of each detection."""

    @staticmethod
    def forward(_: Any, boxes: torch.Tensor, scores: torch.Tensor, most: int) -> torch.Tensor:
        rows = []
        for image, classes in enumerate(scores.float()):
            for label, row in enumerate(classes):
                kept = nms(boxes[image].float(), row, IOU)[:most]
                rows += [(image, label, box) for box in kept[row[kept] > SCORE].tolist()]
        return torch.tensor(rows, dtype=torch.int64, device=boxes.device).reshape(-1, 3)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, most: int) -> Any:
        limits = [g.op("Constant", value_t=torch.tensor([limit])) for limit in (most, IOU, SCORE)]
        return g.op("NonMaxSuppression", boxes, scores, *limits)


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """Passes half of the channels through residual blocks, and mixes every intermediate result."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _conv(inputs, outputs), _conv((2 + depth) * half, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(2, dim=1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, dim=1))


class Yolo(nn.Module):
    """An anchor-free detector in the style of YOLOv8, for images whose sides are multiples of 32.

    It returns all boxes, all scores, and the detections left by NMS as rows of image, class, score and four corners.
    """

    def __init__(self, width: int, depth: int, classes: int, most: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(5)]
        self.most, self.stem = most, _conv(3, width, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_conv(size, 2 * size, 3, 2), _CrossStage(2 * size, 2 * size, depth)) for size in widths[:4]
        )
        self.pool, self.pooled = nn.MaxPool2d(5, 1, 2), _conv(3 * widths[4], widths[4])
        self.neck = nn.ModuleList(_CrossStage(3 * size, size, 1) for size in (widths[3], widths[2]))
        self.heads = nn.ModuleList(
            nn.Sequential(_conv(size, widths[2], 3), nn.Conv2d(widths[2], 4 * BINS + classes, 1)) for size in widths[2:]
        )

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pooled = self.pool(maps[4])
        maps[4] = self.pooled(torch.cat([maps[4], pooled, self.pool(pooled)], dim=1))
        for level, block in zip((3, 2), self.neck, strict=True):
            maps[level] = block(torch.cat([nn.functional.interpolate(maps[level + 1], scale_factor=2), maps[level]], 1))
        levels = [self._decode(head(maps[2 + index]), 8 << index) for index, head in enumerate(self.heads)]
        boxes, scores = (torch.cat(parts, dim=2) for parts in zip(*levels, strict=True))
        boxes = boxes.transpose(1, 2)
        images, labels, kept = _Nms.apply(boxes, scores, self.most).unbind(1)
        columns = [images.to(scores), labels.to(scores), scores[images, labels, kept]]
        return boxes, scores, torch.cat([torch.stack(columns, dim=1), boxes[images, kept]], dim=1)

    @staticmethod
    def _decode(raw: torch.Tensor, stride: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the corners in pixels and the scores of one level, each as `[batch, channels, cells]`."""
        rows, columns, bins = (torch.arange(size, device=raw.device).to(raw) for size in (*raw.shape[2:], BINS))
        centres = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1]).flatten(1) + 0.5
        raw = raw.flatten(2)
        sides = raw[:, : 4 * BINS].reshape(raw.shape[0], 4, BINS, -1).softmax(2)
        before, after = (sides * bins[:, None]).sum(2).chunk(2, dim=1)
        return torch.cat([centres - before, centres + after], dim=1) * stride, raw[:, 4 * BINS :].sigmoid()
