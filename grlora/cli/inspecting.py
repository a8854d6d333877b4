"""Show how a data set is read."""

import os
from typing import Any

import numpy as np

from grlora.cli.display import show_table
from grlora.config.core import Data
from grlora.config.section import validated
from grlora.data.pictures import require_readable
from grlora.data.sources import catalogs
from grlora.data.summary import SPLIT_TITLES, summary
from grlora.errors import InputError

READING_KEYS = ("data.layout", "data.label_column", "data.pixel_max")


def show_data(path: str, settings: dict[str, Any]) -> None:
    if other := [key for key in settings if key not in READING_KEYS]:
        raise InputError(f"{other[0]} does not change how files are read. These do: {', '.join(READING_KEYS)}.")
    location = path if "://" in path else os.path.expanduser(path)  # noqa: PTH111
    data = validated(Data, settings | {"data.source": "folder", "data.path": location})
    (catalog,) = catalogs(data)
    account, splits = catalog.account, catalog.splits
    print(f"{summary([catalog])}\n\nRead as {account.layout}.")
    counts = [np.bincount(samples.labels, minlength=len(catalog.class_names)) for samples in splits.values()]
    origins = [(SPLIT_TITLES[split], account.origins[split], f"{len(samples):,}") for split, samples in splits.items()]
    show_table(["Split", "From", "Images"], origins, 2)
    print()
    show_table(
        ["Class", *(SPLIT_TITLES[split] for split in splits)], list(zip(catalog.class_names, *counts, strict=True))
    )
    copies = [part.locate(row) for part in catalog.copies.values() for row in part.rows]
    if copies:
        print("\nThese stay, although their bytes are also a training image's:", *copies, sep="\n  ")
    if account.left_out:
        print("\nLeft out:", *(f"{name}: {reason}" for name, reason in account.left_out), sep="\n  ")
    require_readable(splits.values(), data.pixel_max)
