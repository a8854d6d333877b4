"""Open an image file as it looks: upright, opaque, and with eight bits a channel. This needs no torch."""

import io
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError

from grlora.data.catalog import Encoded, Samples, Spilled
from grlora.errors import InputError
from grlora.runtime.versions import VERSION
from grlora.store.cache import cache_folder

MOST_NAMED = 50
FEWEST_KEPT = 2000  # Fewer images are opened again in a moment.
SIXTEEN_BITS = 2**16 - 1
# By EXIF orientation. Pillow's exif_transpose also rewrites the other tags, and fails on odd ones.
_UPRIGHT = dict(zip((2, 3, 4, 5, 6, 7, 8), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), strict=True))

warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # It remarks on odd EXIF tags.


class Picture(NamedTuple):
    image: Image.Image  # In mode L or RGB.
    # The brightest value of an image of more than eight bits, if nothing says which value is white.
    peak: float | None = None

    @property
    def is_dim(self) -> bool:
        """Whether the top two of its sixteen bits are unused, as when a camera stores 8 to 14 in them."""
        return self.peak is not None and 0 < self.peak < 2**14


def _open(image: Encoded) -> Image.Image:
    if isinstance(image, np.ndarray):
        return Image.fromarray(image)
    if isinstance(image, Image.Image):
        return image.copy()
    image = image.read() if isinstance(image, Spilled) else image
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)


def _upright(image: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF fails in many ways, and says nothing about the pixels.
        turn = None
    return image if turn is None else image.transpose(turn)


def _eight_bit(image: Image.Image, white: float | None) -> Picture:
    values = np.asarray(image, np.float32)
    low, peak, is_float = float(values.min()), float(values.max()), image.mode == "F"
    if not np.isfinite([low, peak]).all():
        raise ValueError("it has pixels that are not finite numbers")
    top = white or (1 if is_float else SIXTEEN_BITS)
    if low < -0.01 * top:
        raise ValueError(f"its values go down to {low:g}, and black must be 0")
    if white is None and peak > 1.01 * top:
        raise ValueError(f"its values reach {peak:g}. Set data.pixel_max to the value that is white")
    # Sixteen bits keep their top eight, as Pillow does with colour.
    scaled = values // 256 if top == SIXTEEN_BITS else (values * (255 / top)).round()
    return Picture(Image.fromarray(scaled.clip(0, 255).astype(np.uint8)), None if white or is_float else peak)


def _read(encoded: Encoded, mode: str, white: float | None, is_draft: bool) -> Picture:
    image = _open(encoded)
    is_deep_colour = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.format != "BMP"
    if is_draft:
        image.draft("L", (1, 1))  # A JPEG is then read to its end, with little of the work.
    image.load()
    image, peak = _upright(image), None
    if image.mode.startswith(("I", "F")):
        image, peak = _eight_bit(image, white)
    elif is_deep_colour:
        if white not in (None, SIXTEEN_BITS):
            raise ValueError("Pillow reads only the top 8 of a colour image's 16 bits. Convert it to 8 bits")
        peak = None if white else 256.0 * int(np.asarray(image.convert("RGB")).max()) + 255
    if image.has_transparency_data:  # The colours under transparent pixels are arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Picture(image if image.mode == mode else image.convert(mode), peak)


class UnreadableError(InputError):
    def __init__(self, encoded: Encoded, cause: str) -> None:
        super().__init__(f"Cannot read {encoded if isinstance(encoded, Path) else 'an image'}: {cause}.")
        self.cause = cause

    def __reduce__(self) -> tuple[object, ...]:
        return InputError, self.args


def read_picture(encoded: Encoded, mode: str, white: float | None, is_draft: bool = False) -> Picture:
    """The image in Pillow's `mode`, L or RGB. `white` is the setting `data.pixel_max`."""
    try:
        return _read(encoded, mode, white, is_draft)
    except UnidentifiedImageError:
        raise UnreadableError(encoded, "not an image in a format that Pillow reads") from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own for a damaged file.
        raise UnreadableError(encoded, str(error).rstrip(".")) from None


def unknown_range(peak: float) -> str:
    bits = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
    return (
        f"16-bit values reach only {peak:g}, so it is not known which is white. Set data.pixel_max: "
        f"{2**bits - 1} if {bits} bits are used, or {SIXTEEN_BITS} if the pictures are just dark"
    )


class _Finding(NamedTuple):
    fault: str | None = None
    is_deep: bool = False
    dim_peak: float = 0


_findings: dict[tuple[int, float | None], _Finding] = {}  # By digest, so that a study checks each image once.


def _inspect(images: Sequence[Encoded], white: float | None) -> list[_Finding]:
    findings = []
    for encoded in images:
        try:
            picture = read_picture(encoded, "L", white, is_draft=True)
            findings.append(_Finding(None, picture.peak is not None, picture.is_dim * (picture.peak or 0)))
        except UnreadableError as error:
            findings.append(_Finding(error.cause))
    return findings


def _plain_file() -> Path:
    return cache_folder() / f"readable-{VERSION}-{PIL.__version__}.digests"


def _known_plain() -> np.ndarray:
    """The digests of the ordinary, readable images that earlier commands on this machine have opened."""
    with suppress(OSError):
        return np.fromfile(_plain_file(), np.uint64)
    return np.zeros(0, np.uint64)


def _keep_plain(digests: np.ndarray) -> None:
    """Opening every image is most of a command's start, and a dry run, the run and each resume would all do it."""
    if len(digests) >= FEWEST_KEPT:
        with suppress(OSError), _plain_file().open("ab") as file:
            file.write(digests.tobytes())


def require_readable(parts: Iterable[Samples], white: float | None) -> None:
    """Name all the unreadable images at once, and refuse deep ones whose range is unknown."""
    faults: list[str] = []
    plain, added = np.sort(_known_plain()), [np.zeros(0, np.uint64)]
    for part in filter(None, parts):
        part = part[plain.searchsorted(part.digests, "left") == plain.searchsorted(part.digests, "right")]
        new = part[np.array([(digest, white) not in _findings for digest in part.digests.tolist()], bool)]
        images = new.fetch() if len(new) else []
        with ThreadPoolExecutor(8) as pool:
            batches = pool.map(
                partial(_inspect, white=white), (images[at : at + 64] for at in range(0, len(images), 64))
            )
            keys = [(digest, white) for digest in new.digests.tolist()]
            _findings.update(zip(keys, (each for batch in batches for each in batch), strict=True))
        found = [_findings[digest, white] for digest in part.digests.tolist()]
        added.append(part.digests[np.array([each == _Finding() for each in found], bool)])
        faults += [
            f"  {part.locate(row)}: {each.fault}" for row, each in zip(part.rows, found, strict=True) if each.fault
        ]
        # One dark picture is just dark. When most are, the camera has fewer bits than the file.
        dim = [(each.dim_peak, row) for row, each in zip(part.rows, found, strict=True) if each.dim_peak]
        if 2 * len(dim) > sum(each.is_deep for each in found):
            peak, row = max(dim)
            raise InputError(f"In {part.locate(row)} and {len(dim) - 1:,} more, {unknown_range(peak)}.")
    if white is None:  # With it, an image of more than eight bits also looks plain.
        _keep_plain(np.concatenate(added))
    if faults:
        heading = f"{len(faults):,} image(s) cannot be read. Repair, convert or remove them:"
        raise InputError("\n".join([heading, *sorted(faults)[:MOST_NAMED]]))
