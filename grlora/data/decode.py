"""Decode images into padded batches of pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from grlora.data.catalog import Encoded
from grlora.data.pictures import UnreadableError, read_picture, unknown_range
from grlora.data.views import Pixels, Views

Decoded = tuple[np.ndarray, float]  # (height, width, channels) uint8, and the original aspect ratio.


def decode(encoded: Encoded, views: Views, is_checked: bool = True) -> Decoded:
    """Large images are shrunk to twice the input size, which bounds memory and keeps detail for crops.

    A data set's images have been checked together. Any other is refused if it would be read as nearly black.
    """
    image, peak = read_picture(encoded, "L" if views.channels == 1 else "RGB", views.white)
    if not is_checked and peak and peak < 2**12:
        raise UnreadableError(encoded, f"its {unknown_range(peak)}")
    (width, height), limit = image.size, 2 * views.size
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
