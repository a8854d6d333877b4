"""Add classes to a saved model."""

from typing import Any

from grlora.cli.display import resumable, shortened, show_table
from grlora.errors import listed
from grlora.loop.continuation import Added, add_classes
from grlora.runtime.machine import default_device, limit_threads
from grlora.saved.files import model_folder
from grlora.store.folder import Folder


def learn_classes(model: str, changes: dict[str, Any], output: str, threads: int | None, trust_code: bool) -> None:
    limit_threads(threads)
    folder = Folder.at(output)
    with resumable("Learning") as display:
        for event in add_classes(model_folder(model), changes, folder, default_device(), trust_code):
            if isinstance(event, Added):
                added = event
            elif isinstance(event, str):
                display.say(event)
            else:
                display.progress(event.done, event.tasks, {})
    lines = [
        (listed(task.class_names), len(task.train), len(task.test), f"{accuracy:.2f}")
        for task, accuracy in zip(added.tasks, added.accuracies, strict=True)
    ]
    show_table(["New classes", "Training images", "Test images", "Test accuracy"], lines)
    print(f"\nModel:  {shortened(folder / 'model')}  ({added.tasks[-1].stop} classes)")
