"""After each task, fit and evaluate the head settings that have not seen it yet."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError

from grlora.backbones import Tensors
from grlora.config import Config
from grlora.config.text import short_hash
from grlora.data.stream import Task
from grlora.errors import DivergedError
from grlora.loop.evaluate import Answers, evaluate
from grlora.loop.meter import Meter
from grlora.loop.predictions import predictions_file
from grlora.loop.result import FORMAT, build_result
from grlora.methods.base import FittedHead, Method
from grlora.plan import head_identity, plugin_digests
from grlora.runtime import distributed
from grlora.store.checkpoints import Checkpoints, pack, task_name, unpack
from grlora.store.folder import Folder


def head_key(config: Config) -> str:
    """The name of the files for a set of head settings."""
    return short_hash(head_identity(config.effective(), config.head_keys, plugin_digests(config)))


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


def _routing(config: Config) -> str:
    """Equal for configs that route alike, and so can share their passes."""
    router = config.parts.get("routing.kind")
    keys = {
        "routing.kind",
        *(router.reads if router else ()),
        *(key for each in (router.sections() if router else ()) for key in each.declared()),
    }
    return short_hash({key: value for key, value in config.effective().items() if key in keys})


class HeadStage:
    """Keeps `heads/KEY.json` (the result so far, with its counts) and, at the end, the head and its predictions."""

    def __init__(self, method: Method, configs: Sequence[Config], stream: Sequence[Task], run: Folder) -> None:
        self.method, self.configs, self.stream, self.folder = method, configs, stream, run / "heads"
        self.keys = [head_key(config) for config in configs]
        self.histories = distributed.from_first(
            lambda: [stored_evaluations(self.folder, key, len(stream)) for key in self.keys]
        )
        self.results: list[dict[str, Any]] = []
        # For heads that observe: each task's features, and each head's state with the number of tasks in it.
        self._features = Checkpoints(run, "features")
        self._states: list[tuple[Tensors, int]] = [({}, 0) for _ in configs]

    def update(self, trained: list[dict[str, Any]]) -> bool:
        """Bring every head up to the last of the `trained` tasks. Returns whether any needed it."""
        done, checkpoint = len(trained), trained[-1]["sha256"]
        behind = []
        if any(map(self.method.observes, self.configs)):
            self._store_features(trained)
        by_routing: dict[object, list[int]] = {}
        for index, (config, history) in enumerate(zip(self.configs, self.histories, strict=True)):
            if len(history) < done or history[done - 1]["checkpoint"] != checkpoint:
                history[done - 1 :] = [{"checkpoint": checkpoint, "seconds": {}}]
                behind.append(index)
                if self.method.is_evaluated(config, done, len(self.stream)):
                    by_routing.setdefault(_routing(config), []).append(index)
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

    def _store_features(self, trained: list[dict[str, Any]]) -> None:
        """They can be had only now, before the next task changes the weights. One pass serves every head."""
        index, checkpoint = len(trained) - 1, trained[-1]["sha256"]
        task = self.method.training_task(self.stream[index], self.stream)
        if distributed.from_first(lambda: self._features.load(index, checkpoint) is None):
            with Meter(self.method.device) as meter, meter.phase("features"):
                content = pack(self.method.observation(task) if task else {})
            distributed.from_first(lambda: self._features.save(index, content, dict(meter.seconds), checkpoint)[1])

    def _fit(self, index: int, done: int, meter: Meter) -> Tensors:
        method, config = self.method, self.configs[index]
        state, observed = self._states[index]
        for task in range(observed, done) if method.observes(config) else ():
            if observation := unpack(self._features.content(task)):
                state = method.observe(config, state, observation)
            meter.seconds[self.keys[index]] += self._features.folder.read_json(f"{task_name(task)}.json")["features"]
        self._states[index] = state, done
        return state | method.fit_head(config, state)

    def _evaluate(self, group: list[int], trained: list[dict[str, Any]]) -> None:
        """The group shares its backbone passes, and each member is charged for all of them."""
        method, seen = self.method, self.stream[: len(trained)]
        with Meter(method.device) as meter:
            heads = []
            for index in group:
                with meter.phase(self.keys[index]):
                    tensors = distributed.from_first(partial(self._fit, index, len(seen), meter), method.device)
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    raise DivergedError(
                        f"The head is not finite after task {len(seen)}. If it is aligned, lower align.lr."
                    )
                heads.append(FittedHead(self.configs[index], tensors))
            answers = {}
            for split in ("test",) if seen[0].val is None else ("val", "test"):
                method.reused_seconds = 0.0
                with meter.phase(split):
                    answers[split] = evaluate(method, heads, seen, split)
        seconds = meter.seconds
        for place, index in enumerate(group):
            entry = self.histories[index][-1]
            entry |= {split: each[place].counts() for split, each in answers.items()}
            entry["seconds"] = {"align": seconds[self.keys[index]], "evaluate": seconds["val"] + seconds["test"]}
            # A new image's latency includes the work that this evaluation could reuse.
            entry |= {"test_seconds": seconds["test"] + method.reused_seconds, "peak_memory_bytes": meter.peak_bytes}
        if len(seen) == len(self.stream):
            self._finish(group, heads, answers["test"], trained)

    def _finish(
        self, group: list[int], heads: list[FittedHead], answers: list[Answers], trained: list[dict[str, Any]]
    ) -> None:
        model = self.method.config.model
        macs = self.method.macs(
            torch.zeros(1, model.channels, model.image_size, model.image_size, device=self.method.device)
        )
        for index, head, answered in zip(group, heads, answers, strict=True):
            content = pack(head.tensors)
            stored = len(content) + self._stored_bytes(head.config, trained)
            self.histories[index][-1] |= {"macs": macs, "stored_bytes": stored}
            self.histories[index][-1]["head_sha256"] = hashlib.sha256(content).hexdigest()
            if distributed.rank() == 0:
                self.folder.write(f"{self.keys[index]}.safetensors", content)
                self.folder.write(f"{self.keys[index]}.parquet", predictions_file(answered, self.stream))

    def _stored_bytes(self, config: Config, trained: list[dict[str, Any]]) -> int:
        """Of the records as a saved model holds them, and of any replay buffer."""
        stored = 0
        for facts in trained:
            omitted = (*self.method.unneeded(config), *(() if facts is trained[-1] else self.method.replaced))
            stored += facts["bytes"] - sum(size for name, size in facts["sizes"].items() if name.startswith(omitted))
        return stored
