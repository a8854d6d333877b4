"""What makes two runs the same, and what keeps one from being continued."""

from collections.abc import Collection, Mapping
from typing import Any

from grlora.config import Config
from grlora.config.former import ADDED, without_added
from grlora.errors import InputError
from grlora.plan.catalogue import builtin_settings
from grlora.runtime.versions import CODE_DIGEST, VERSION

# Where the files lie and how they are found. What was found counts by its digest.
LOCATING = {"data.path", "data.layout", "data.label_column", "model.weights"}
HEAD_INPUTS = ("head", "router")


def _contents(inputs: Mapping[str, str], is_head: bool) -> dict[str, str]:
    chosen = (name for name in inputs if name != "code" and (name in HEAD_INPUTS) == is_head)
    return {f"content of the {name}": inputs[name] for name in chosen}


def training_identity(
    settings: Mapping[str, Any], head_keys: Collection[str], inputs: Mapping[str, str]
) -> dict[str, Any]:
    """All that decides the checkpoints, from the settings that a run reads and the digests of its files."""
    kept = {key: value for key, value in without_added(settings).items() if key not in {*head_keys, *LOCATING}}
    return kept | _contents(inputs, is_head=False)


def head_identity(settings: Mapping[str, Any], head_keys: Collection[str], inputs: Mapping[str, str]) -> dict[str, Any]:
    """All that decides what is made of the checkpoints."""
    return {key: value for key, value in without_added(settings).items() if key in head_keys} | _contents(inputs, True)


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], place: object) -> None:
    """Refuse to continue other work. A setting newer than the folder counts as the value that it acted on."""
    defaults = {key: each.default for key, each in builtin_settings().items()} | ADDED
    differences = [
        f"  {key}: was {before!r}, now {after!r}"
        for key in sorted(stored.keys() | wanted.keys())
        if (before := stored.get(key, defaults.get(key))) != (after := wanted.get(key, defaults.get(key)))
    ]
    if differences:
        lines = [f"{place} was made with other settings:", *differences, "Restore them, or choose a new --output."]
        raise InputError("\n".join(lines))


def require_same_code(version: str | None, digest: str | None, place: object) -> None:
    """Refuse results from this version before it was edited. What another release stored is that release's."""
    if version == VERSION and digest != CODE_DIGEST:
        raise InputError(
            f"grlora's own code has been edited since {place} got its results, so they may no longer be what it gives. "
            "Undo the edit, or choose a new --output."
        )


def require_alike(config: Config, earlier: Mapping[str, Any], workers: int, is_on_gpu: bool) -> None:
    """Refuse to add to results that came about under other conditions. `earlier` is a result's `environment`."""
    conditions = config.parts["method"].conditions
    before, now = (
        conditions(config, earlier["workers"], earlier["device"] != "cpu"),
        conditions(config, workers, is_on_gpu),
    )
    for name in before:
        if before[name] != now[name]:
            raise InputError(
                f"The results so far have {name} {before[name]}, and the next would have {now[name]}, which gives "
                f"{config.model.name} other results. Continue with {name} {before[name]}, or choose a new --output."
            )


def continued_precision(setting: str, begun: str | None, offered: str) -> str:
    """The precision in which to go on with results that have `begun` in one, where the setting would give `offered`."""
    if setting == "auto" and begun not in (None, "fp32") and offered == "fp32":
        raise InputError(
            f"The results so far were computed in {begun}, which this hardware lacks, and fp32 gives other results. "
            "Continue on a GPU or a CPU with bf16, or choose a new --output."
        )
    return begun or offered
