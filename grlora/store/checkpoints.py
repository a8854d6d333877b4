"""A training's folder. Each task adds its own files and rewrites none, so the size is linear in the tasks."""

import hashlib
from typing import Any

import safetensors.torch
from torch import Tensor

from grlora.store.folder import Folder

FORMAT = 1
Saved = tuple[bytes, dict[str, Any]]  # A task's safetensors file, and facts about its training.


def pack(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    )


def unpack(content: bytes) -> dict[str, Tensor]:
    return safetensors.torch.load(content)


def task_name(index: int) -> str:
    return f"task-{index + 1:03d}"


class Checkpoints:
    def __init__(self, run: Folder, name: str = "checkpoints") -> None:
        self.folder = run / name

    def save(self, index: int, content: bytes, facts: dict[str, Any], parent: str | None) -> Saved:
        """The JSON file is written last, so a checkpoint that has one is whole."""
        facts = {"format": FORMAT, "parent": parent, "sha256": hashlib.sha256(content).hexdigest(), **facts}
        self.folder.write(f"{task_name(index)}.safetensors", content)
        self.folder.write_json(f"{task_name(index)}.json", facts)
        return content, facts

    def load(self, index: int, parent: str | None) -> Saved | None:
        """None if the checkpoint is missing or damaged, or continues from another than `parent`."""
        try:
            self.folder.read_json(f"{task_name(index)}.json")
            content = self.content(index)
        except (FileNotFoundError, ValueError):
            return None
        facts = self.folder.read_versioned(f"{task_name(index)}.json", FORMAT)
        is_sound = facts.get("sha256") == hashlib.sha256(content).hexdigest() and facts.get("parent") == parent
        return (content, facts) if is_sound else None

    def content(self, index: int) -> bytes:
        return self.folder.read(f"{task_name(index)}.safetensors")
