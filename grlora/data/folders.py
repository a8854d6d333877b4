"""Data sets laid out as a folder for each class."""

from typing import NamedTuple

from grlora.data.catalog import Account
from grlora.data.names import assign_splits, is_bare_split, split_word
from grlora.data.tree import Placed, Tree, is_image
from grlora.errors import InputError, listed

LAYOUTS = "Lay the data out as <class>/<image> or {train,test}/<class>/<image>, or give a label file or Parquet files."
# A folder of one of these names that holds all the others is packaging, not a class.
WRAPPERS = {"data", "dataset", "images", "imgs", "img", "photos", "pictures"}


class _Image(NamedTuple):
    file: str
    folders: list[str]  # Those on its path that have not been given a meaning yet.


def _by_folder(images: list[_Image]) -> dict[str, list[_Image]]:
    """The images below each folder, with that folder taken off their paths."""
    groups: dict[str, list[_Image]] = {}
    for file, folders in images:
        if folders:
            groups.setdefault(folders[0], []).append(_Image(file, folders[1:]))
    return groups


def _unwrapped(images: list[_Image], name: str) -> list[_Image]:
    """Go down through folders that only hold the data set, as an unpacked archive's do."""
    while len(groups := _by_folder(images)) == 1:
        ((only, inside),) = groups.items()
        below = _by_folder(inside)
        holds_splits = any(split_word(each) == "train" and _by_folder(below[each]) for each in below)
        if not below or not (only.lower() in WRAPPERS or only == name or holds_splits):
            break
        images, name = inside, only
    return images


def _splits(groups: dict[str, list[_Image]], tree: Tree) -> dict[str, str]:
    """The split of each top folder that is one; or nothing, if the folders are classes."""
    kinds = {name: split_word(name) for name, inside in groups.items() if _by_folder(inside)}
    bare = [name for name in groups if is_bare_split(name)]
    has_plain_classes = any(name not in kinds and not split_word(name) for name in groups)
    if "train" not in kinds.values():
        if len({split_word(name) for name in bare}) > 1:
            raise InputError(
                f"{listed(bare)} in {tree.root} could be classes, or splits whose images have no labels. "
                "For splits, give a label file or put class folders in each. For classes, set data.layout=top-folders."
            )
        return {}
    splits = assign_splits(kinds.values())
    if has_plain_classes and not any(split_word(name) in ("val", "test", "dev", "eval") for name in groups):
        raise InputError(
            f"{tree.root} can be read in two ways: as the classes {listed(list(groups))} (set "
            f"data.layout=top-folders), or as a training split with classes inside (give its own folder as data.path)."
        )
    return {name: splits[kind] for name, kind in kinds.items() if kind in splits}


def _require_one_reading(parts: dict[str, list[_Image]], tree: Tree) -> None:
    """Where classes have folders inside, either level could be the classes."""
    for images in parts.values():
        paths = {tuple(image.folders) for image in images if image.folders}
        top, inner = sorted({path[0] for path in paths}), sorted({path[-1] for path in paths})
        # Tiny ImageNet keeps each class's files in `<class>/images`, which can only be read in one way.
        is_packaged = len(paths) == len(top) and all(len(path) == 1 or path[-1].lower() in WRAPPERS for path in paths)
        if not is_packaged:
            example = next(image.file for image in images if len(image.folders) > 1)
            raise InputError(
                f"{tree.root} has folders inside its class folders, as in {example}, so it can be read in two ways:\n"
                f"  data.layout=top-folders    gives {len(top)} class(es): {listed(top, 5)}\n"
                f"  data.layout=inner-folders  gives {len(inner)} class(es): {listed(inner, 5)}\n"
                "Choose one with --set, or give a label file."
            )


def place_by_folder(tree: Tree, layout: str) -> tuple[list[Placed], Account]:
    """Each image's class and split. `layout` is a value of `data.layout`."""
    images = _unwrapped([_Image(file, file.split("/")[:-1]) for file in tree.files if is_image(file)], tree.root.name)
    groups = _by_folder(images)
    try:
        splits = _splits(groups, tree)
    except InputError:
        if layout == "auto":
            raise
        splits = {}
    parts = {name: _unwrapped(groups[name], name) for name in splits} or {"": images}
    if layout == "auto":
        _require_one_reading(parts, tree)
    level = -1 if layout == "inner-folders" else 0
    placed = [
        Placed(file, folders[level], splits.get(name, "train"))
        for name, inside in parts.items()
        for file, folders in inside
        if folders
    ]
    if not placed:
        unread = sorted({each.reason for each in tree.left_out((), {}, "in no class folder")})
        found = f" Its files are: {'; '.join(unread[:5])}." if unread else ""
        raise InputError(f"Found no images in class folders under {tree.root}.{found} {LAYOUTS}")
    unsplit = {
        image.file: f"{name}/ is no train, val or test split"
        for name, inside in groups.items()
        if splits and name not in splits
        for image in inside
        if image.folders
    }
    origins = {split: ", ".join(f"{name}/" for name in splits if splits[name] == split) for split in splits.values()}
    left_out = tree.left_out((image.file for image in placed), unsplit, "in no class folder")
    return placed, Account("a folder for each class", origins or {"train": "the class folders"}, left_out)
