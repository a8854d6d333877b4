"""Say in one line what a run learns from, and what it leaves out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from grlora.data.catalog import Catalog

SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
MOST_REASONS = 3


def _remarks(catalog: Catalog) -> Iterator[str]:
    classes = len(catalog.class_names)
    for split, samples in catalog.splits.items():
        if (present := len(np.unique(samples.labels))) < classes:
            yield f"{present} of the {classes} classes have {SPLIT_TITLES[split]} images"
    for split, copies in catalog.copies.items():
        if len(copies):
            yield f"{len(copies):,} {SPLIT_TITLES[split]} image(s) are copies of training images"
    yield from catalog.account.notes


def _left_out(catalogs: Sequence[Catalog]) -> str:
    reasons = Counter(each.reason for catalog in catalogs for each in catalog.account.left_out)
    if not reasons:
        return "no file left out"
    common = [f"{count:,} {reason}" for reason, count in reasons.most_common(MOST_REASONS)]
    rest = ", and others that `grlora data` lists" if len(reasons) > MOST_REASONS else ""
    return f"{reasons.total():,} file(s) left out: {', '.join(common)}{rest}"


def summary(catalogs: Sequence[Catalog], classes: int | None = None, used: Mapping[str, int] | None = None) -> str:
    """`classes` and `used` count the classes and each split's images that a run takes. By default, all count."""
    whole: Counter[str] = Counter()
    for catalog in catalogs:
        whole.update({split: len(samples) for split, samples in catalog.splits.items()})
    used = used or whole
    every = sum(len(catalog.class_names) for catalog in catalogs)
    counts = [f"{used[split]:,} {title}" for split, title in SPLIT_TITLES.items() if used.get(split)]
    parts = [
        f"{every} classes" if classes in (None, every) else f"{classes} of {every} classes",
        f"{', '.join(counts)} images" + (f", of {whole.total():,}" if sum(used.values()) < whole.total() else ""),
        *dict.fromkeys(remark for catalog in catalogs for remark in _remarks(catalog)),
        _left_out(catalogs),
    ]
    return "Data: " + "; ".join(parts).encode(errors="backslashreplace").decode() + "."
