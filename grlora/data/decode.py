"""Decode images into padded batches of pixels."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from grlora.data.catalog import Encoded
from grlora.data.views import Pixels, Views
from grlora.errors import InputError

Decoded = tuple[np.ndarray, float]  # (height, width, channels) uint8, and the original aspect ratio.


def _open(image: Encoded) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    if isinstance(image, Image.Image):
        return image.copy()
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def decode(encoded: Encoded, views: Views) -> Decoded:
    """Large images are shrunk to twice the input size, which bounds memory and keeps detail for crops."""
    mode, limit = "L" if views.channels == 1 else "RGB", 2 * views.size
    try:
        image = _open(encoded)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode != mode:
            image = image.convert(mode)
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError) as error:
        name = encoded if isinstance(encoded, Path) else "an image"
        raise InputError(f"Cannot read {name}: {error}") from None
    width, height = image.size
    if max(width, height) > 1.25 * limit:
        image = image.resize((min(width, limit), min(height, limit)), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(image)), width / height


def collate(images: Sequence[Decoded], views: Views) -> Pixels:
    sizes = np.array([pixels.shape[:2] for pixels, _ in images])
    values = np.zeros((len(images), *sizes.max(axis=0), views.channels), np.uint8)
    for canvas, (pixels, _) in zip(values, images, strict=True):
        canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
    return Pixels(
        torch.from_numpy(values).permute(0, 3, 1, 2),
        torch.from_numpy(sizes).float(),
        torch.tensor([aspect for _, aspect in images]),
        bool((sizes == views.size).all()),
    )
