"""Decide how the files at a path are to be read, or refuse if there are two ways."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from grlora.data import label_file
from grlora.data.catalog import Catalog
from grlora.data.folders import place_by_folder
from grlora.data.label_file import Table, read_table
from grlora.data.listing import named_split, place_by_labels
from grlora.data.names import is_bare_split, name_key
from grlora.data.parquet import image_column, read_parquet
from grlora.data.tree import Placed, Tree, catalog_of, is_image
from grlora.errors import InputError, listed

MOST_TABLES = 32  # More are notes on single images, as some labelling tools write them.


def _is_conventional(file: Path) -> bool:
    """Whether its name says that it holds a data set's labels, unlike `train_log.csv`."""
    stem = file.stem.lower()
    return stem in ("metadata", "labels") or is_bare_split(re.sub(r"(list|labels|files)$", "", stem))


def _tables(tree: Tree) -> Iterator[Table]:
    """The files near the top of the tree that list images. Each split of a Hugging Face folder has its own."""
    names = [name for name in tree.files if name.count("/") < 3 and name.lower().endswith(label_file.SUFFIXES)]
    for file in (tree.root / name for name in names):
        if _is_conventional(file):
            yield from filter(None, [read_table(file)])
        elif file.suffix.lower() != ".txt" and len(names) <= MOST_TABLES:
            with suppress(InputError):  # It is probably about something else, and is reported as left out.
                yield from filter(None, [read_table(file)])


def _classes(placed: list[Placed]) -> str:
    names = sorted({image.label for image in placed})
    return f"{len(names)} class(es): {listed(names, 5)}"


def _read_images(tree: Tree, layout: str, label_column: str | None) -> Catalog:
    root, tables = tree.root, list(_tables(tree)) if layout == "auto" else []
    if not tables:
        return catalog_of(root, *place_by_folder(tree, layout))
    labelled = [table for table in tables if table.label_column(label_column) is not None]
    conventional = [table for table in labelled if _is_conventional(table.file)]
    if any(named_split(table.file, root) == "train" for table in conventional):
        return catalog_of(root, *place_by_labels(root, conventional, label_column, tree))
    try:
        placed, account = place_by_folder(tree, layout)
    except InputError:
        placed = []
    if len({image.label for image in placed}) < 2 or label_column:
        if len(labelled) > 1:
            raise InputError(f"{root} has the label files {listed([t.file.name for t in labelled])}. Give one's path.")
        return catalog_of(root, *place_by_labels(root, (labelled or tables)[:1], label_column, tree))
    for table in tables:
        if table in labelled:
            other, _ = place_by_labels(root, [table], None, tree)
            if {*map(_spelt, other)} <= {*map(_spelt, placed)}:
                continue
            second = f"data.path={table.file}  gives {_classes(other)}"
        else:
            second = (
                f"data.label_column=NAME   takes them from {table.file.name}, which has {listed(table.header or [])}"
            )
        raise InputError(
            f"{root} has both class folders and a file that lists images, so it can be read in two ways:\n"
            f"  data.layout=top-folders  gives {_classes(placed)}\n  {second}\nChoose one with --set."
        )
    return catalog_of(root, placed, account)


def _spelt(image: Placed) -> Placed:
    return image._replace(label=name_key(image.label))


def read_tree(tree: Tree, layout: str, label_column: str | None) -> Catalog:
    """`layout` and `label_column` are the settings of those names."""
    files = [name for name in tree.files if name.lower().endswith(".parquet")] if layout == "auto" else []
    tables = [name for name in files if image_column(tree.root / name)]
    folders = sorted({name.split("/")[-2] for name in tree.files if "/" in name and is_image(name)})
    if tables and len(folders) > 1:
        raise InputError(
            f"{tree.root} can be read in two ways: as the Parquet files {listed(tables, 3)} (move them to a folder of "
            f"their own), or as the images in {listed(folders, 5)} (set data.layout=top-folders)."
        )
    if tables:
        return read_parquet(tree, tables, label_column)
    if files and not any(map(is_image, tree.files)):
        raise InputError(f"The Parquet files in {tree.root} have no column image or img.")
    return _read_images(tree, layout, label_column)


def read_label_file(file: Path, label_column: str | None) -> Catalog:
    if (table := read_table(file)) is None:
        raise InputError(
            f"{file} names no images. It needs a header with the columns path and label, or lines such as 'a.jpg, cat'."
        )
    return catalog_of(file.parent, *place_by_labels(file.parent, [table], label_column, None))
