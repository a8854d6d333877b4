"""LoRA methods that run a projector for each adapted site, and keep what it remembers."""

from abc import abstractmethod

import torch

from grlora.backbones import Tensors
from grlora.backbones.low_rank import SITES, Update, site_name
from grlora.backbones.pretrained import weightless_model
from grlora.backbones.vit import Weights
from grlora.config import Config
from grlora.data.stream import Task, TaskInfo
from grlora.methods.vit.lora import LoraMethod
from grlora.projectors import Layers, Projector, Sharing
from grlora.projectors.base import Energy, epsilons
from grlora.runtime import distributed

MEMORY = "projector."


class ProjectingMethod(LoraMethod):
    """`memory` holds, for each site and each task so far, what the projector remembered."""

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.projector = self.build_projector()
        self.memory: dict[str, list[Tensors]] = {site: [] for site in self.backbone.targets}

    @abstractmethod
    def build_projector(self) -> Projector: ...

    @classmethod
    def check(cls, config: Config) -> str:
        digest = super().check(config)
        epsilons(config.of(Energy), len(weightless_model(config.model.name, config.model.image_size).blocks), 0)
        return digest

    @classmethod
    def later_keys(cls, config: Config) -> set[str]:
        """The first task has no projector. What one remembers of that task is added afterwards."""
        sections = (Energy, *(config.parts["projector.kind"].sections() if "projector.kind" in config.parts else ()))
        return super().later_keys(config) | {"projector.kind", *(key for each in sections for key in each.declared())}

    def _layers(self, task: Task, weights: Weights, site: str) -> Layers:
        def subtracted() -> Weights:
            return {name: 2 * start - weights[name] for name, start in self.backbone.pretrained.items()}

        return Layers(
            task.index,
            lambda: self.covariances(task, weights, site),
            lambda: self.covariances(task, subtracted(), site),
        )

    def sharings(self, task: Task) -> dict[str, Sharing]:
        """The projector's plan for each site. The first task has none, and goes wholly into the shared weight."""
        sharings = {}
        for site, memory in self.memory.items() if task.index else ():
            plan = self.projector.plan(self._layers(task, self.weights, site), memory)
            sharings[site] = Sharing(**distributed.from_first(vars(plan).copy, self.device))
        return sharings

    @torch.no_grad()
    def remember(self, task: Task, record: Tensors) -> Tensors:
        weights = self.backbone.merged(self.weights, Update.from_named(record, "shared"))
        return {
            MEMORY + site_name(site, name): tensor
            for site, memory in self.memory.items()
            for name, tensor in self.projector.remember(self._layers(task, weights, site), memory).items()
        }

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        for memory in self.memory.values():
            memory.append({})
        for key, tensor in record.items():
            if key.startswith(MEMORY):
                site, _, name = key.removeprefix(MEMORY).partition(".")
                site, name = (site, name) if name and site in SITES[1:] else ("qkv", key.removeprefix(MEMORY))
                self.memory[site][-1][name] = tensor.to(self.maths_device)
