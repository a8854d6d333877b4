"""After each task, fit and evaluate the head settings that have not seen it yet."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError

from grlora import distributed
from grlora.config import Config
from grlora.data.stream import Task
from grlora.errors import DivergedError
from grlora.loop.evaluate import evaluate
from grlora.loop.meter import Meter
from grlora.loop.result import FORMAT, build_result
from grlora.methods.base import Head, Method
from grlora.settings import effective, head_identity
from grlora.store.checkpoints import pack, unpack
from grlora.store.folder import Folder
from grlora.text import short_hash


def head_key(settings: Mapping[str, Any]) -> str:
    """The name of a head setting's files, from the settings that its run reads."""
    return short_hash(head_identity(settings))


def stored_evaluations(heads: Folder, key: str, tasks: int) -> list[dict[str, Any]]:
    """A head setting's evaluation after each task so far. The last counts only if its head is whole."""
    try:
        heads.read_json(f"{key}.json")
    except (FileNotFoundError, ValueError):
        return []
    evaluations = list(heads.read_versioned(f"{key}.json", FORMAT)["evaluations"])
    if len(evaluations) < tasks:
        return evaluations
    try:
        content = heads.read(f"{key}.safetensors")
        unpack(content)
    except (FileNotFoundError, SafetensorError):
        return evaluations[:-1]
    is_sound = evaluations[-1].get("head_sha256") in (None, hashlib.sha256(content).hexdigest())
    return evaluations if is_sound else evaluations[:-1]


class HeadStage:
    """Keeps `heads/KEY.json` (the result so far, with its counts) and, at the end, `heads/KEY.safetensors`."""

    def __init__(self, method: Method, configs: Sequence[Config], stream: Sequence[Task], run: Folder) -> None:
        self.method, self.configs, self.stream, self.folder = method, configs, stream, run / "heads"
        self.keys = [head_key(effective(config)) for config in configs]
        self.histories = distributed.from_first(
            lambda: [stored_evaluations(self.folder, key, len(stream)) for key in self.keys]
        )
        self.results: list[dict[str, Any]] = []

    def update(self, trained: list[dict[str, Any]]) -> bool:
        """Bring every head up to the last of the `trained` tasks. Returns whether any needed it."""
        done, checkpoint = len(trained), trained[-1]["sha256"]
        behind = []
        by_routing: dict[object, list[int]] = {}
        for index, (config, history) in enumerate(zip(self.configs, self.histories, strict=True)):
            if len(history) < done or history[done - 1]["checkpoint"] != checkpoint:
                history[done - 1 :] = [{"checkpoint": checkpoint, "seconds": {}}]
                behind.append(index)
                if self.method.is_evaluated(config, done, len(self.stream)):
                    by_routing.setdefault(config.routing, []).append(index)
        for group in by_routing.values():
            self._evaluate(group, trained)
        self.results = [
            build_result(config, self.stream, trained, history[:done])
            for config, history in zip(self.configs, self.histories, strict=True)
        ]
        if distributed.rank() == 0:
            for index in behind:
                stored = self.results[index] | {"evaluations": self.histories[index]}
                self.folder.write_json(f"{self.keys[index]}.json", stored, indent=None)
        return bool(behind)

    def _evaluate(self, group: list[int], trained: list[dict[str, Any]]) -> None:
        """The group shares its backbone passes, and each member is charged for all of them."""
        method, seen = self.method, self.stream[: len(trained)]
        with Meter(method.device) as meter:
            heads = []
            for index in group:
                with meter.phase(self.keys[index]):
                    tensors = distributed.from_first(partial(method.fit_head, self.configs[index]), method.device)
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    raise DivergedError(f"Alignment diverged after task {len(seen)}. Lower align.lr.")
                heads.append(Head(self.configs[index], tensors))
            counts = {}
            for split in ("test",) if seen[0].val is None else ("val", "test"):
                with meter.phase(split):
                    counts[split] = evaluate(method, heads, seen, split)
        seconds = meter.seconds
        for place, index in enumerate(group):
            entry = self.histories[index][-1]
            entry |= {split: each[place] for split, each in counts.items()}
            entry["seconds"] = {"align": seconds[self.keys[index]], "evaluate": seconds["val"] + seconds["test"]}
            entry |= {"test_seconds": seconds["test"], "peak_memory_bytes": meter.peak_bytes}
        if len(seen) == len(self.stream):
            self._finish(group, heads, trained)

    def _finish(self, group: list[int], heads: list[Head], trained: list[dict[str, Any]]) -> None:
        model = self.method.config.model
        macs = self.method.macs(
            torch.zeros(1, model.channels, model.image_size, model.image_size, device=self.method.device)
        )
        for index, head in zip(group, heads, strict=True):
            content = pack(head.tensors)
            stored = len(content) + sum(facts["lasting_bytes"] for facts in trained[:-1]) + trained[-1]["bytes"]
            self.histories[index][-1] |= {"macs": macs, "stored_bytes": stored}
            self.histories[index][-1]["head_sha256"] = hashlib.sha256(content).hexdigest()
            if distributed.rank() == 0:
                self.folder.write(f"{self.keys[index]}.safetensors", content)
