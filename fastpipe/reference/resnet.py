"""ResNet18 without its classifier (He et al. 2016, "Deep Residual Learning")."""

import os
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastpipe.support.extras import require

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HUB_REPOSITORY = "timm/resnet18.a1_in1k"
_WIDEST_VECTOR = 16  # floats in an AVX-512 register


class ResNet18(nn.Module):
    """Maps normalised (N, 3, H, W) images to (N, 8 * width) pooled features.

    The attributes are named as in published weight files.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.out_features = 8 * width
        self.conv1 = _convolution(3, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = _stage(width, width, stride=1)
        self.layer2 = _stage(width, 2 * width, stride=2)
        self.layer3 = _stage(2 * width, 4 * width, stride=2)
        self.layer4 = _stage(4 * width, 8 * width, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, padding=1)
        deepest: Tensor = self.layer4(self.layer3(self.layer2(self.layer1(maps))))
        return deepest.mean((2, 3))

    def load_weights(self, source: str | os.PathLike[str]) -> None:
        """Load "imagenet" from the Hugging Face hub, or a safetensors or PyTorch file."""
        purpose = "Loading ResNet18 weights"
        if source == "imagenet":
            hub = require("huggingface_hub", extra="reference", purpose=purpose)
            source = hub.hf_hub_download(HUB_REPOSITORY, "model.safetensors")
        path = Path(source).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f'Encoder weights must be "imagenet" or a file; got {path}')
        load = partial(torch.load, map_location="cpu", weights_only=True)
        if path.suffix == ".safetensors":
            load = require("safetensors.torch", extra="reference", purpose=purpose).load_file
        wrong = f"{path} does not hold this ResNet18's weights"
        try:
            weights = {name: value for name, value in load(path).items() if name[:3] != "fc."}
        except Exception as error:  # a damaged file raises almost any type
            raise ValueError(f"{wrong}: it cannot be read as a state dict") from error
        own = self.state_dict()
        for name, tensor in own.items():
            shape = getattr(weights.get(name), "shape", None)
            if shape != tensor.shape and "num_batches" not in name:
                raise ValueError(
                    f"{wrong}: it has no {name!r} of shape {tuple(tensor.shape)}. Published "
                    "weights need encoder_width=64."
                )
        if extra := weights.keys() - own.keys():
            raise ValueError(f"{wrong}: it also has {min(extra)!r}, as a deeper ResNet does")
        self.load_state_dict(weights)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs, 3, stride=1)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = (
            nn.Sequential(_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
            if stride > 1
            else nn.Identity()
        )

    def forward(self, maps: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        return residual.add_(self.downsample(maps)).relu_()


def _stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _ResidualBlock(inputs, outputs, stride), _ResidualBlock(outputs, outputs, stride=1)
    )


class _NarrowShortcut(nn.Conv2d):
    """A strided 1x1 convolution that takes its stride by slicing.

    With channels-last maps of fewer channels than a vector register holds, oneDNN's kernel for the
    weights' gradient overruns its workspace: it crashes, or gives wrong gradients on two threads.
    See https://github.com/uxlfoundation/oneDNN/issues/6035.
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input[:, :, :: self.stride[0], :: self.stride[1]], self.weight)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    kind = _NarrowShortcut if size == 1 and inputs < _WIDEST_VECTOR else nn.Conv2d
    layer = kind(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
