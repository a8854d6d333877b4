"""GR-LoRA (Lin, Wan and Yang), its efficient variant, and the rows of its ablation."""

from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from grlora import distributed
from grlora.backbones import Tensors
from grlora.backbones.low_rank import LowRank
from grlora.backbones.pretrained import outline
from grlora.config import Config, keys_of
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Learned, Outcome
from grlora.methods.lora_branches import Branches
from grlora.methods.vit import VitMethod
from grlora.projectors import Layers, Projector, Sharing, projector_class
from grlora.projectors.base import epsilons

MEMORY = "projector."


class GrLora(VitMethod):
    """What the projector keeps out of the shared weight is recycled into the task's own module."""

    has_modules = True
    trains_a: ClassVar[bool] = True
    has_projector: ClassVar[bool] = True

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.memory: list[Tensors] = []

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        keys = super().reads(config) | keys_of("lora")
        if cls.has_projector:
            keys |= {"projector.kind"} | projector_class(config.projector.kind).reads
        if cls.has_modules:
            keys |= keys_of("lms") if config.lms.weight and cls.has_projector else {"lms.weight"}
        return keys

    @classmethod
    def check(cls, config: Config) -> str:
        digest = super().check(config)
        epsilons(config.projector, len(outline(config.model.name, config.model.image_size).blocks), 0)
        return digest

    @cached_property
    def projector(self) -> Projector:
        """Made only for training, so that loading a model never imports code that its files name."""
        return projector_class(self.config.projector.kind)(self.config.projector)

    def _layers(self, task: Task, weights: Tensor) -> Layers:
        return Layers(
            task.index,
            lambda: self.covariances(task, weights),
            lambda: self.covariances(task, 2 * self.backbone.pretrained - weights),
        )

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        sharing = None
        if task.index and self.has_projector:
            plan = self.projector.plan(self._layers(task, self.weights), self.memory)
            sharing = Sharing(**distributed.from_first(lambda: vars(plan), self.device))
        adapted = self.weights[:, self.backbone.targets]
        self.branches = Branches(self.config, adapted, sharing, self.has_modules, task.random(self.config.seed, "lora"))
        self.old_modules = task.random(self.config.seed, "lms")
        self.is_searching = bool(self.branches.relaxations)

    def learned(self) -> dict[str, Learned]:
        return super().learned() | self.branches.learned(self.trains_a) if self.task.stop > 1 else {}

    def mismatched_update(self, module: LowRank | None, relaxed: LowRank | None) -> LowRank | None:
        """BA + G_j. LMS must send no gradient into S, which would cost much accuracy."""
        return self.branches.shared() + module + (relaxed and relaxed.detach())

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        tokens, relaxed, lms = self.backbone.embed(inputs), self.branches.relaxed(), self.config.lms
        loss = self.task_loss(self.backbone.features(tokens, self.weights, self.branches.whole() + relaxed), labels)
        if not (self.has_modules and self.modules and lms.weight):
            return loss
        update = self.mismatched_update(self.modules[self.old_modules.integers(len(self.modules))], relaxed)
        with torch.set_grad_enabled(lms.trains == "all"):
            mismatched = self.backbone.features(tokens, self.weights, update)
        return loss + lms.weight * self.loss_over_all_classes(mismatched, labels)

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self._loss_under(self.weights, inputs, labels)

    def _loss_under(self, weights: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        update = (self.branches.whole() + self.branches.relaxed()).detach()
        return self.task_loss(self.backbone.features(self.backbone.embed(inputs), weights, update), labels)

    def between_epochs(self, task: Task, epoch: int) -> bool:
        if not self.is_searching:
            return False
        settings, weights = self.config.projector, self.weights.clone().requires_grad_()
        inputs, labels = task.train.sample(settings.search_images, task.random(self.config.seed, "search", epoch))
        for part, targets in zip(*(each.split(self.config.train.batch_size) for each in (inputs, labels)), strict=True):
            (self._loss_under(weights, part, targets) * len(part)).backward(inputs=[weights])
        assert weights.grad is not None
        gradients = weights.grad[:, self.backbone.targets].to(self.maths_device)
        shares = epsilons(settings, len(gradients), task.index)
        found = [
            relaxation.search(gradients[layer, target], settings.search_energy or shares[layer], settings.zeta)
            for layer, relaxations in enumerate(self.branches.relaxations)
            for target, relaxation in enumerate(relaxations)
        ]
        self.is_searching = any(found)
        return self.is_searching

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        shared, module = self.branches.shared() + self.branches.relaxed(), self.branches.module()
        weights = self.backbone.merged(self.weights, shared)
        record = shared.named("shared") | (module.named("module") if module else {})
        record |= self.class_record(task, weights, module)
        remembered = self.projector.remember(self._layers(task, weights), self.memory)
        record |= {MEMORY + name: tensor for name, tensor in remembered.items()}
        return Outcome(record, self._layer_figures(shared, module))

    def _layer_figures(self, shared: LowRank, module: LowRank | None) -> dict[str, list[float]]:
        sharing, none = self.branches.sharing, [0.0] * self.backbone.layers
        kept, recycled = (part.dense().square().sum(dim=(1, 2, 3)) for part in (shared, module or shared))
        return {
            "frozen": list(sharing.frozen_dimensions) if sharing and sharing.frozen_dimensions else none,
            "relaxed": [sum(map(len, layer)) / len(layer) for layer in self.branches.relaxations] or none,
            "recycled": (recycled / (kept + recycled)).nan_to_num().tolist() if module else none,
        }

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.memory.append(
            {
                name.removeprefix(MEMORY): each.to(self.maths_device)
                for name, each in record.items()
                if name.startswith(MEMORY)
            }
        )


class EfficientGrLora(GrLora):
    """E-GR-LoRA: A keeps its random start."""

    trains_a = False


class LoraDrs(GrLora):
    """What the projector keeps out is discarded, so there are no modules, LMS, GMS or routing."""

    has_modules = False


class SingleLora(GrLora):
    """Nothing is shared: each task has its own LoRA on the pre-trained weights."""

    has_projector = False

    def mismatched_update(self, module: LowRank | None, relaxed: LowRank | None) -> LowRank | None:
        return module

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        module = self.branches.shared()
        return Outcome(module.named("module") | self.class_record(task, self.weights, module), {})
