"""A study's per-image predictions, which outlive its trainings' folders, and the images that they are of."""

import io
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from grlora.config.core import Data
from grlora.config.section import validated
from grlora.data.catalog import Encoded
from grlora.data.pictures import read_picture
from grlora.data.sources import catalogs
from grlora.errors import InputError
from grlora.loop.head_stage import head_key
from grlora.loop.predictions import FORMAT
from grlora.store.folder import Folder
from grlora.study.backup import read_rows
from grlora.study.files import PREDICTIONS
from grlora.study.rows import Row


def _read(folder: Folder, name: str) -> pa.Table | None:
    with suppress(FileNotFoundError, pa.ArrowException):
        return pq.read_table(pa.BufferReader(folder.read(name)), read_dictionary=["source", "label", "predicted"])
    return None


class Predictions:
    """Keeps `predictions.parquet` up to date with the finished rows whose test figures are reported."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._rows: set[int] | None = None

    def write(self, rows: Iterable[Row]) -> None:
        wanted = {row.number: row for row in rows if row.status == "finished" and row.stage != "search"}
        if wanted.keys() == self._rows:
            return
        stored = _read(self._folder, PREDICTIONS)
        present = set(stored["row"].unique().to_pylist()) if stored else set()
        added = []
        for number in sorted(wanted.keys() - present):
            heads = self._folder / "trials" / wanted[number].training / "heads"
            if table := _read(heads, f"{head_key(wanted[number].config)}.parquet"):
                added.append(table.add_column(0, "row", pa.array(np.full(len(table), number))))
        if added:
            whole = pa.concat_tables([stored, *added] if stored else added)
            content = io.BytesIO()
            pq.write_table(whole.replace_schema_metadata({"format": str(FORMAT)}), content, compression="zstd")
            self._folder.write(PREDICTIONS, content.getvalue())
        self._rows = set(wanted)


def row_predictions(predictions: pd.DataFrame | None, row: int, folder: Folder) -> pd.DataFrame:
    if predictions is None or not (own := predictions["row"] == row).any():
        raise InputError(
            f"Row {row} of {folder} has no predictions. They are kept for finished rows that are not a search's "
            "trials, and were trained with grlora 0.4 or later."
        )
    return predictions[own].drop(columns="row").reset_index(drop=True)


def pictures(folder: Folder, row: int, digests: Sequence[int]) -> list[Image.Image]:
    """Those of a row's test images that have these values in the column `image`, read again from its data."""
    settings = next(each.settings for each in read_rows(folder)[0] if each.number == row)
    data = validated(Data, {key: value for key, value in settings.items() if key.startswith("data.")})
    found: dict[int, Encoded] = {}
    for catalog in catalogs(data):
        chosen = catalog.test[np.isin(catalog.test.digests, np.array(digests, np.uint64))]
        found |= dict(zip(chosen.digests.tolist(), chosen.fetch() if len(chosen) else (), strict=True))
    if any(int(digest) not in found for digest in digests):
        raise InputError(f"The data of row {row} has changed since it ran, and no longer holds its test images.")
    return [read_picture(found[int(digest)], "RGB", data.pixel_max).image for digest in digests]
