"""Show how far a study has got."""

from collections import Counter

from grlora.cli.display import duration, shortened, show_table
from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.store.lease import is_leased
from grlora.study.backup import read_description, read_rows
from grlora.study.files import LOGS, PROGRESS

MOST_LISTED = 50
ORDER = ("failed", "running", "pending", "pruned", "finished")


def _time_left(folder: Folder) -> str:
    try:
        progress = folder.read_json(PROGRESS)
        return (
            f"About {duration((progress['total'] - progress['done']) * progress['seconds'] / progress['done'])} left."
        )
    except (FileNotFoundError, ValueError, ZeroDivisionError):
        return "The time left is not known yet."


def show_status(location: str) -> None:
    folder = Folder.at(location)
    if (description := read_description(folder)) is None:
        raise InputError(f"{folder} holds no study. Give a study's --output folder.")
    rows, is_running, definition = read_rows(folder)[0], is_leased(folder), description["definition"]
    for row in rows:
        if row.status == "running" and not is_running:  # Its driver was killed before it could say so.
            row.status = "pending"
    counts = Counter(row.status for row in rows)
    tally = ", ".join(f"{counts[status]} {status}" for status in reversed(ORDER) if counts[status])
    print(f"{definition['name']} on {definition['preset']}: {tally or 'no rows yet'}.")
    if is_running:
        print(f"It is running. {_time_left(folder)}")
    elif counts["pending"] or counts["failed"] or not description.get("concluded", True):
        print(f"It is not running. To continue it: grlora study {shortened(folder)}")
    else:
        print("It has ended.")
    rows.sort(key=lambda row: ORDER.index(row.status))
    lines = [
        (row.number, row.status, row.label, f"{shortened(folder / LOGS)}/{row.log}" if row.log else "")
        for row in rows[:MOST_LISTED]
    ]
    print()
    show_table(["Row", "Status", "Setting", "Log"], lines, 4)
    if len(rows) > MOST_LISTED:
        print(f"… and {len(rows) - MOST_LISTED:,} more, in results.parquet.")
    for row in rows[: min(counts["failed"], MOST_LISTED)]:
        print(f"\nRow {row.number} failed: {row.error}")
