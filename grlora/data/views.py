"""Crop, flip, resize and normalise whole batches on the device."""

import math
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from grlora.config import Config

CROP_TRIES = 10
NOISE_COLUMNS = 3 + 2 * CROP_TRIES


class Pixels(NamedTuple):
    values: Tensor  # (n, channels, height, width) uint8; each image fills the top left corner.
    sizes: Tensor  # (n, 2): the height and width that it fills.
    aspects: Tensor  # (n,): its width over its height, before any shrinking.
    is_input_size: bool  # Every image already has the network's size.

    def take(self, chosen: Tensor) -> "Pixels":
        return Pixels(self.values[chosen], self.sizes[chosen], self.aspects[chosen], self.is_input_size)

    def to(self, device: torch.device) -> "Pixels":
        values, sizes, aspects = (tensor.to(device, non_blocking=True) for tensor in self[:3])
        return Pixels(values, sizes, aspects, self.is_input_size)


def _kernel(distance: Tensor, interpolation: str) -> Tensor:
    if interpolation == "bilinear":
        return (1 - distance).clamp(min=0)
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, far * (distance < 2))


def _resampler(start: Tensor, extent: Tensor, filled: Tensor, canvas: int, size: int, interpolation: str) -> Tensor:
    """(n, size, canvas) antialiased weights along one axis. `start` and `extent` are shares of `filled`."""
    step = (extent * filled / size)[:, None, None]
    centres = (start * filled)[:, None, None] + step * (torch.arange(size, device=start.device)[:, None] + 0.5)
    sources = torch.arange(canvas, device=start.device) + 0.5
    weights = _kernel((sources - centres).abs() / step.clamp(min=1), interpolation) * (sources < filled[:, None, None])
    return weights / weights.sum(dim=2, keepdim=True)


def _random_extents(aspects: Tensor, noise: Tensor, scale: float, ratio: float) -> Tensor:
    """(n, 2) shares of height and width: the first of several tries that fits, or else the largest crop."""
    area = scale + (1 - scale) * noise[:, :CROP_TRIES]
    stretch = torch.exp(math.log(ratio) * (2 * noise[:, CROP_TRIES:] - 1)) / aspects[:, None]
    tries = torch.stack([area / stretch, area * stretch], dim=2).sqrt()
    largest = _largest_extents(aspects, aspects.clamp(1 / ratio, ratio))
    tries = torch.cat([tries, largest[:, None]], dim=1)
    first = (tries <= 1).all(dim=2).int().argmax(dim=1)
    return tries[torch.arange(len(tries), device=tries.device), first]


def _largest_extents(aspects: Tensor, wanted: Tensor | float) -> Tensor:
    return torch.stack([aspects / wanted, wanted / aspects], dim=1).clamp(max=1)


class Views:
    """Turns decoded images into the network's input."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.augment, self.device = config.augment, device
        self.white = config.data.pixel_max
        self.size, self.channels = config.model.image_size, config.model.channels
        self.mean, self.std = (
            torch.tensor(values, device=device).reshape(-1, 1, 1) for values in (config.model.mean, config.model.std)
        )

    @property
    def is_random(self) -> bool:
        return self.augment.flip or self.augment.crop_scale < 1 or self.augment.rand_operations > 0

    def __call__(self, pixels: Pixels, noise: Tensor | None = None) -> Tensor:
        """The test view; or, given (n, NOISE_COLUMNS) uniform noise, the training view."""
        images, augment = pixels.values / 255, self.augment
        if noise is not None and augment.crop_scale < 1:
            extents = _random_extents(pixels.aspects, noise[:, 3:], augment.crop_scale, augment.crop_ratio)
            images = self._resize(images, pixels.sizes, (1 - extents) * noise[:, 1:3], extents, "bilinear")
        elif augment.test_crop not in (None, 1) or not pixels.is_input_size:
            extents = torch.ones_like(pixels.sizes)
            if augment.test_crop:
                extents = augment.test_crop * _largest_extents(pixels.aspects, 1.0)
            images = self._resize(images, pixels.sizes, (1 - extents) / 2, extents, augment.test_interpolation)
        if noise is not None and augment.flip:
            images = torch.where(noise[:, 0, None, None, None] < 0.5, images.flip(3), images)
        if noise is not None and augment.rand_operations:
            images = self._rand_augmented(images, noise)
        return images.sub_(self.mean).div_(self.std)

    def _rand_augmented(self, images: Tensor, noise: Tensor) -> Tensor:
        """torchvision's RandAugment draws from the global generator, which is seeded here by each image's own noise."""
        from torchvision.transforms.v2 import InterpolationMode, RandAugment

        transform = RandAugment(
            self.augment.rand_operations, self.augment.rand_magnitude, 31, InterpolationMode.BILINEAR
        )
        changed = []
        with torch.random.fork_rng(devices=[]):
            for image, row in zip((255 * images).round().byte().cpu(), noise.cpu().numpy(), strict=True):
                torch.default_generator.manual_seed(zlib.crc32(row.tobytes()))
                changed.append(transform(image))
        return torch.stack(changed).to(self.device) / 255

    def to_bytes(self, inputs: Tensor) -> Tensor:
        return ((inputs * self.std + self.mean) * 255).round().to(torch.uint8)

    def from_bytes(self, pixels: Tensor) -> Tensor:
        return (pixels / 255 - self.mean) / self.std

    def _resize(self, images: Tensor, sizes: Tensor, starts: Tensor, extents: Tensor, interpolation: str) -> Tensor:
        rows, columns = (
            _resampler(starts[:, axis], extents[:, axis], sizes[:, axis], canvas, self.size, interpolation)
            for axis, canvas in enumerate(images.shape[2:])
        )
        narrow = (images.flatten(1, 2) @ columns.mT).unflatten(1, images.shape[1:3])
        return (rows[:, None] @ narrow).clamp_(0, 1)
