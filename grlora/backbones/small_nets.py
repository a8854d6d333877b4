"""The nets of the GPM and IRGP papers. Their layers have no bias."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.errors import InputError


class Layer(nn.Module):
    """A linear layer or a convolution, with its weight as an (outputs, inputs) matrix either way.

    A method that constrains the layer sets `override`, which then computes the output.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 0, stride: int = 1, padding: int = 0) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding = kernel, stride, padding
        self.weight = nn.Parameter(torch.empty(outputs, inputs * max(kernel, 1) ** 2))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)
        self.override: Callable[[Tensor], Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        return self.override(inputs) if self.override else self.output(inputs, self.weight)

    def output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if not self.kernel:
            return F.linear(inputs, weight)
        return F.conv2d(inputs, weight.view(len(weight), -1, self.kernel, self.kernel), None, self.stride, self.padding)

    def rows(self, inputs: Tensor) -> Tensor:
        """The vectors that the weight multiplies: a convolution's are its patches."""
        if not self.kernel:
            return inputs
        return F.unfold(inputs, self.kernel, padding=self.padding, stride=self.stride).mT.flatten(0, 1)


class BatchStatistics(nn.Module):
    """Batch norm that keeps no running statistics, and accepts a batch of one.

    It uses the mean and variance in `fixed`, (2, channels), and without them the batch's own.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.fixed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = (None, None) if self.fixed is None else self.fixed
        return torch.batch_norm(x, self.weight, self.bias, mean, variance, self.fixed is None, 0.0, 1e-5, True)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Sequential(Layer(inputs, outputs, 3, stride, 1), BatchStatistics(outputs), nn.ReLU())
        reshaping = [] if stride == 1 else [Layer(inputs, outputs, 1, stride), BatchStatistics(outputs)]
        self.shortcut = nn.Sequential(*reshaping)
        self.second = nn.Sequential(Layer(outputs, outputs, 3, 1, 1), BatchStatistics(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(self.first(x)) + self.shortcut(x))


def _mlp(channels: int, size: int) -> tuple[list[nn.Module], int]:
    return [nn.Flatten(), Layer(channels * size**2, 100), nn.ReLU(), Layer(100, 100), nn.ReLU()], 100


def _alexnet(channels: int, size: int) -> tuple[list[nn.Module], int]:
    body: list[nn.Module] = []
    for outputs, kernel, dropout in ((64, 4, 0.2), (128, 3, 0.2), (256, 2, 0.5)):
        body += [
            Layer(channels, outputs, kernel),
            BatchStatistics(outputs),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.MaxPool2d(2),
        ]
        channels, size = outputs, (size - kernel + 1) // 2
    if size < 1:
        raise InputError("model.image_size must be at least 19 for alexnet.")
    body.append(nn.Flatten())
    for inputs in (channels * size**2, 2048):
        body += [Layer(inputs, 2048), BatchStatistics(2048), nn.ReLU(), nn.Dropout(0.5)]
    return body, 2048


def _lenet(channels: int, size: int) -> tuple[list[nn.Module], int]:
    body: list[nn.Module] = []
    for outputs in (20, 50):
        body += [
            Layer(channels, outputs, 5, padding=2),
            nn.ReLU(),
            nn.LocalResponseNorm(4, 0.001 / 9),
            nn.MaxPool2d(3, 2, 1),
        ]
        channels, size = outputs, (size + 1) // 2
    body += [nn.Flatten(), Layer(channels * size**2, 800), nn.ReLU(), Layer(800, 500), nn.ReLU()]
    for layer in body:
        if isinstance(layer, Layer):  # It has no batch norm, and learns slowly from PyTorch's smaller weights.
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return body, 500


def _resnet18(channels: int, size: int) -> tuple[list[nn.Module], int]:
    stem_stride = 2 if size > 32 else 1
    body: list[nn.Module] = [Layer(channels, 20, 3, stem_stride, 1), BatchStatistics(20), nn.ReLU()]
    channels, size = 20, -(-size // stem_stride)
    for outputs, stride in ((20, 1), (40, 2), (80, 2), (160, 2)):
        body += [Residual(channels, outputs, stride), Residual(outputs, outputs, 1)]
        channels, size = outputs, -(-size // stride)
    if size < 2:
        raise InputError("model.image_size must be at least 9 for resnet18.")
    return [*body, nn.AvgPool2d(2), nn.Flatten()], channels * (size // 2) ** 2


SMALL_NETS = {"mlp": _mlp, "alexnet": _alexnet, "lenet": _lenet, "resnet18": _resnet18}
BATCH_NORM_NETS = ("alexnet", "resnet18")


def build_body(name: str, channels: int, size: int) -> tuple[nn.Sequential, int]:
    """The net up to its head, and the number of features that it gives."""
    modules, features = SMALL_NETS[name](channels, size)
    return nn.Sequential(*modules), features


def layers_of(net: nn.Module) -> list[Layer]:
    return [module for module in net.modules() if isinstance(module, Layer)]


def norms_of(net: nn.Module) -> list[BatchStatistics]:
    return [module for module in net.modules() if isinstance(module, BatchStatistics)]
