"""A stored study, for reading from Python."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.study.files import PLUGINS, read_folder

if TYPE_CHECKING:
    from grlora.saved.model import Model


class Study:
    """What `run_study` and `open_study` return. Nothing here trains, or changes the folder.

    Attributes:
        folder: Where the study lies.
        results: `results.parquet`, with a line for each setting and seed. Its column `row` names the line.
        curves: `curves.parquet`, with each row's figures after each task.
    """

    def __init__(self, location: str | Path) -> None:
        self.folder = Folder.at(location)
        files = read_folder(self.folder)
        self.results: pd.DataFrame = files.results
        self.curves: pd.DataFrame = files.curves
        self._predictions = files.predictions

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.results["status"].value_counts().items())
        return f"<Study at {self.folder}: {counts or 'no rows'}>"

    def predictions(self, row: int) -> pd.DataFrame:
        """A line for each test image, with the answer that a finished row gave for it after the last task."""
        from grlora.study.predictions import row_predictions

        return row_predictions(self._predictions, row, self.folder)

    def _plugin(self, name: str) -> str:
        try:
            return (self.folder / PLUGINS).read(name).decode()
        except (OSError, ValueError):
            raise InputError(f"{self.folder / PLUGINS}/{name} is missing or damaged.") from None

    def model(
        self,
        row: int | None = None,
        trust_code: bool = False,
        *,
        device: str | None = None,
        weights: str | Path | None = None,
    ) -> "Model":
        """The model of a finished row, or without `row` the study's winner.

        Args:
            row: A value of the column `row` in `results`.
            trust_code: As for `load`, like `device` and `weights`.
        """
        from grlora.loop.export import export_model, is_whole
        from grlora.plan.stored import stored_config
        from grlora.saved.files import holds_model_of
        from grlora.saved.model import PREDICTING, load_from
        from grlora.study.backup import read_rows

        if row is None:
            return load_from(self.folder / "model", device, weights, trust_code)
        stored = next((each for each in read_rows(self.folder)[0] if each.number == row), None)
        if stored is None or stored.status != "finished" or stored.result is None:
            state = "does not exist" if stored is None else f"is {stored.status}"
            raise InputError(f"Row {row} of {self.folder} {state}. Only a finished row has a model.")
        training = self.folder / "trials" / self.results.set_index("row")["training"][row]
        config = stored_config(stored.settings, self._plugin, f"Row {row} of {self.folder}", trust_code, PREDICTING)
        if is_whole(training, config, stored.result["tasks"]):
            with tempfile.TemporaryDirectory(prefix="grlora-") as scratch:
                export_model(training, config, stored.result, stored.inputs["weights"], Folder.at(scratch))
                return load_from(Folder.at(scratch), device, weights, trust_code)
        if holds_model_of(self.folder / "model", stored.result):
            return load_from(self.folder / "model", device, weights, trust_code)
        raise InputError(
            f"The checkpoints of row {row} are damaged, or were deleted to fit in keep_gb. "
            f"To train it again, give grlora.train the settings in {self.folder}/rows/{row:05d}.json."
        )
