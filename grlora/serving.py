"""A saved model behind MLflow's pyfunc interface. MLflow imports this module by name, so nothing is pickled."""

from typing import Any

import pandas as pd

from grlora.saved.model import Predicted, load


class Served:
    def __init__(self, path: str) -> None:
        self.model = load(path, trust_code=True)  # To load an MLflow model is to run the code in it already.

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """The column `image` holds files' bytes. Paths would let a server's clients read its files."""
        predictions = self.model.predict(map(bytes, model_input["image"]), (params or {}).get("task") or None)
        return pd.DataFrame(predictions, columns=Predicted._fields)


def _load_pyfunc(path: str) -> Served:
    return Served(path)
