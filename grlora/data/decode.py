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
        return image
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def decode(encoded: Encoded, views: Views) -> Decoded:
    """Sides are shrunk to twice the input size at most, which bounds memory and keeps detail for crops."""
    try:
        image = ImageOps.exif_transpose(_open(encoded))
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("L" if views.channels == 1 else "RGB")
    except (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError) as error:
        name = encoded if isinstance(encoded, Path) else "an image"
        raise InputError(f"Cannot read {name}: {error}") from None
    width, height = image.size
    shrunk = image.resize((min(width, 2 * views.size), min(height, 2 * views.size)), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(shrunk)), width / height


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
