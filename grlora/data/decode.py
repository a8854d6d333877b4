"""Decode images into padded batches of pixels."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from grlora.data.catalog import Encoded
from grlora.data.views import Pixels, Views
from grlora.errors import InputError

UNREADABLE = (OSError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError)
Decoded = tuple[np.ndarray, float]  # (height, width, channels) uint8, and the original aspect ratio.


def _open(image: Encoded) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    if isinstance(image, Image.Image):
        return image.copy()
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def fault(encoded: Encoded) -> str | None:
    """Why the image cannot be read, if it cannot."""
    try:
        with _open(encoded) as image:
            image.draft("L", (1, 1))  # A JPEG is then read to its end, with little of the work.
            image.load()
    except UnidentifiedImageError:
        return "not an image in a format that Pillow reads"
    except UNREADABLE as error:
        return str(error)
    return None


def decode(encoded: Encoded, views: Views) -> Decoded:
    """Large images are shrunk to twice the input size, which bounds memory and keeps detail for crops."""
    mode, limit = "L" if views.channels == 1 else "RGB", 2 * views.size
    try:
        image = _open(encoded)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:  # The colours under transparent pixels are arbitrary.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
    except UNREADABLE as error:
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
