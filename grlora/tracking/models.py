"""A saved model as an MLflow model."""

import tempfile
import warnings
from pathlib import Path

from grlora.runtime.versions import library_versions
from grlora.saved.files import DESCRIPTION, model_files, read_description
from grlora.store.folder import Folder

warnings.filterwarnings("ignore", ".*An input example was not provided")  # It would be a user's image.


def save_model(model: Folder, target: Path) -> None:
    """With a copy of grlora, which no package index holds."""
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    signature = ModelSignature(
        Schema([ColSpec("binary", "image")]),
        Schema([ColSpec("string", "label"), ColSpec("double", "confidence")]),
        ParamSchema([ParamSpec("task", "long", 0)]),
    )
    with tempfile.TemporaryDirectory(prefix="grlora-") as staging:
        model.copy_to(Folder.at(staging) / "model", [*model_files(read_description(model)), DESCRIPTION])
        pyfunc.save_model(
            str(target),
            loader_module="grlora.serving",
            data_path=str(Path(staging, "model")),
            code_paths=[str(Path(__file__).parents[1])],
            signature=signature,
            pip_requirements=[f"{name}=={version}" for name, version in library_versions().items()],
        )
