"""Recognise the names that people give to splits, and match classes by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from grlora.errors import InputError, listed

_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "dev": "dev",
    "devel": "dev",
    "eval": "eval",
    "evaluation": "eval",
    "extra": "extra",
    "unlabeled": "extra",
    "unlabelled": "extra",
}
# What `dev` and `eval` stand for depends on which splits have a plainer name.
_STAND_INS = {"dev": ("val",), "eval": ("val", "test")}


def split_word(name: str) -> str | None:
    """The kind of split that a name such as `Training`, `seg_test` or `dev-00001` speaks of."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    kinds = [kind for word in words if (kind := _WORDS.get(re.sub(r"(set|data)$", "", word.lower())))]
    return "extra" if "extra" in kinds else next(iter(kinds), None)


def is_bare_split(name: str) -> bool:
    """Whether the name is a split's and nothing more, unlike a class such as `test_tube`."""
    return re.sub(r"[\W\d_]*(set|data|images)?[\W\d_]*$", "", name.lower()) in _WORDS


def assign_splits(kinds: Iterable[str | None]) -> dict[str | None, str]:
    """The split (train, val or test) of each kind from `split_word`. A kind that is missing from it has none."""
    present = set(kinds)
    splits: dict[str | None, str] = {kind: kind for kind in ("train", "val", "test") if kind in present}
    for kind, choices in _STAND_INS.items():
        if kind in present and (free := [split for split in choices if split not in splits.values()]):
            splits[kind] = free[0]
    return splits


def name_key(name: str) -> str:
    """Equal for spellings of one name. A single letter keeps its case, because `a` and `A` are often two classes."""
    name = unicodedata.normalize("NFC", name)
    return name.casefold() if len(name) > 1 else name


def match_classes(found: Mapping[str, Sequence[str]], origin: object, notes: list[str]) -> dict[str, str]:
    """The class of each spelling in `found`, which gives each split's label for every image.

    A class takes its commonest spelling among the training images. What a user should know is added to `notes`.
    """
    commonest: dict[str, str] = {}
    for name, _ in sorted(Counter(found["train"]).items(), key=lambda each: (-each[1], each[0])):
        commonest.setdefault(name_key(name), name)
    classes: dict[str, str] = {}
    for split, labels in found.items():
        names = sorted(set(labels))
        if garbled := [name for name in names if re.search("[\ud800-\udfff]", name)]:
            raise InputError(f"The class {listed(garbled)} in {origin} is not named in UTF-8. Rename its folder.")
        if strange := [name for name in names if name_key(name) not in commonest]:
            raise InputError(
                f"The {split} split of {origin} has classes with no training image: {listed(strange)}. "
                f"The training classes are {listed(sorted(commonest.values()))}. Rename or remove them."
            )
        classes |= {name: commonest[name_key(name)] for name in names}
    if respelt := [f"{name} as {same}" for name, same in classes.items() if name != same]:
        notes.append(f"read {listed(respelt, 3)}")
    return classes
