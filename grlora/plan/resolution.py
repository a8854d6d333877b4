"""From a preset and a user's values to a run's config."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grlora.backbones.pretrained import preprocessing
from grlora.config import Config, flatten
from grlora.config.files import Preset, load_preset
from grlora.errors import InputError
from grlora.plan.catalogue import Catalogue, readers

VALIDATION_SHARE = 0.1


def default_preset(values: Mapping[str, Any]) -> str:
    """The toy preset would make a toy of a user's own images."""
    return "quick" if flatten(values).get("data.path") is None else "folder"


def absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with their paths in full, because Ray's workers have other working folders."""
    full = dict(values)
    for key, names in {"data.path": ("",), "model.weights": ("", "pretrained", "random")}.items():
        path = os.fspath(full[key]) if isinstance(full.get(key), os.PathLike) else full.get(key)
        if isinstance(path, str) and path not in names and "://" not in path and "\0" not in path:
            full[key] = str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111
    return full


def with_validation(config: Config, given: Mapping[str, Any]) -> Config:
    """The config with validation images, unless it has some or the user has `given` a share of 0."""
    is_settled = config.data.validation or config.data.val_per_class or "data.validation" in given
    return config if is_settled else config.replace({"data.validation": VALIDATION_SHARE})


def resolve(preset: str | Preset, values: Mapping[str, Any], catalogue: Catalogue | None = None) -> Config:
    """Later sources win: the parts' and the backbone's defaults, the preset, `values`.

    A value that the run does not read is dropped. `catalogue` knows the plug-ins that a study's other runs use.
    """
    catalogue = catalogue or Catalogue()
    chosen, values = load_preset(preset) if isinstance(preset, str) else preset, absolute_paths(flatten(values))
    named = catalogue.config(chosen.settings | values)
    family = named.parts["method"].family
    given = chosen.values(family, named.method, named.data.path is not None) | values
    draft = catalogue.config(given)
    defaults = preprocessing(draft.model.name) if family == "vit" else {}
    for part in draft.parts.values():
        defaults = defaults | part.defaults
    return catalogue.config(catalogue.config(defaults | given).effective())


def require_read(keys: Iterable[str], configs: Sequence[Config]) -> None:
    """Refuse a key that none of the configs reads: it would look like a setting that makes no difference."""
    for key in keys:
        if not any(key in config.reads for config in configs):
            raise InputError(
                f"{key} would have no effect: method={configs[0].method} does not read it with these settings. "
                f"It is read with {'; or with '.join(readers(key, configs[0]))}."
            )


def single_config(
    preset: str, values: Mapping[str, Any], kept: Mapping[str, Any] | None = None, catalogue: Catalogue | None = None
) -> Config:
    """`kept` holds the defaults of a stored run, which come between the preset and `values`."""
    config = resolve(preset, {**(kept or {}), **flatten(values)}, catalogue)
    require_read(flatten(values), [config])
    return config
