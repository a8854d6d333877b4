"""Gradient Projection Memory (Saha, Garg and Roy, 2021)."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.backbones.small_nets import Layer
from grlora.config import Config, Count, Section, setting
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Learned, Outcome
from grlora.methods.small_net.base import SmallNetMethod
from grlora.projectors import subspace
from grlora.projectors.base import Energy, epsilons, per_layer
from grlora.projectors.constraint import Constraint
from grlora.projectors.relaxation import Penalty


@contextmanager
def overridden(layers: Sequence[Layer], overrides: Sequence[Callable[[Tensor], Tensor] | None]) -> Iterator[None]:
    before = [layer.override for layer in layers]
    for layer, override in zip(layers, overrides, strict=True):
        layer.override = override
    try:
        yield
    finally:
        for layer, override in zip(layers, before, strict=True):
            layer.override = override


class ProjectedMethod(SmallNetMethod):
    """After the first task, each shared layer's gradient is projected."""

    projects_pixels = False

    def constrain(self, task: Task, projections: Sequence[Callable[[Tensor], Tensor]]) -> None:
        self.layers = self.shared_layers(task)
        self.constraints = [Constraint(*each) for each in zip(self.layers, projections, strict=True)]
        self.projects_pixels = task.index > 0 and not self.layers[0].kernel
        if task.index:
            for constraint in self.constraints:
                constraint.layer.override = constraint

    def prepare(self, inputs: Tensor) -> Tensor:
        """An MLP's first layer projects the pixels themselves, which takes half the time in bulk."""
        if not self.projects_pixels:
            return inputs
        return torch.stack([inputs.flatten(1), self.constraints[0].project(inputs.flatten(1))], dim=1)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self.projects_pixels:
            inputs, self.constraints[0].projected = inputs.unbind(1)
        return self.plain_loss(inputs, labels)

    def learned(self) -> dict[str, Learned]:
        learned = super().learned()
        # SGD's update, with momentum too, stays where the gradients are. Weight decay does not.
        if self.config.train.optimizer == "sgd" and not self.config.train.weight_decay:
            return learned
        projections: dict[Tensor, Callable[[Tensor], Tensor]]
        projections = {constraint.layer.weight: constraint.project for constraint in self.constraints}
        return {name: each._replace(project=projections.get(each.tensor)) for name, each in learned.items()}


class Gpm(ProjectedMethod):
    """No layer changes its response to U, the space of the inputs that earlier tasks gave it.

    Subclasses relax parts of U. They either fold the relaxation into the weight, or keep it for its task.
    """

    keeps_relaxations: ClassVar[bool] = False
    energy = Energy

    class Settings(Section):
        prefix = "projector"

        images: Count | list[Count] = setting(300, "Images behind a small net's frozen space; or one count a layer.")

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.frozen: list[Tensor] = []
        self.kept: dict[int, Tensors] = {}

    @classmethod
    def check(cls, config: Config) -> str:
        digest = super().check(config)
        epsilons(config.of(Energy), cls.layer_count(config), 0)
        per_layer(config.of(Gpm.Settings).images, cls.layer_count(config), "projector.images")
        return digest

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        layers = self.shared_layers(task)
        self.frozen = self.frozen or [layer.weight.new_zeros(layer.weight.shape[1], 0) for layer in layers]
        self.constrain(task, [subspace.remover(basis) for basis in self.frozen])
        self.weights_before = [layer.weight.detach().clone() for layer in layers]

    def learned(self) -> dict[str, Learned]:
        learned, train = super().learned(), self.config.train
        for layer, constraint in enumerate(self.constraints):
            for index, relaxation in enumerate(constraint.relaxed):
                beta = 0.0 if self.keeps_relaxations else self.config.of(Penalty).beta
                learned[f"scale.{layer}.{index}"] = Learned(relaxation.offset, train.lr, beta)
        return learned

    def gradients(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Each layer's unprojected weight gradient."""
        weights = [each.with_relaxations(each.layer.weight).detach().requires_grad_() for each in self.constraints]
        overrides = [partial(layer.output, weight=weight) for layer, weight in zip(self.layers, weights, strict=True)]
        with overridden(self.layers, overrides):
            return torch.autograd.grad(self.validation_loss(inputs, labels), weights)

    def layer_inputs(self, task: Task) -> list[Tensor]:
        counts = per_layer(self.config.of(Gpm.Settings).images, len(self.layers), "projector.images")
        with self.watching(self.layers) as seen:
            self.active(task.train.sample(max(counts), task.random(self.config.seed, "subspace"))[0])
        return [layer.rows(seen[layer][0][:count]) for layer, count in zip(self.layers, counts, strict=True)]

    def freeze(self, layer: int, rows: Tensor, share: float) -> Tensors:
        """The record's entries for the directions that this task adds to a layer's frozen space."""
        return {f"frozen.{layer}": subspace.new_directions(self.frozen[layer], rows, share)}

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        record: Tensors = {}
        shares = epsilons(self.config.of(Energy), len(self.layers), task.index)
        for index, rows in enumerate(self.layer_inputs(task)):
            record |= self.freeze(index, rows, shares[index])
        figures: dict[str, list[float]] = {"frozen": [], "relaxed": [], "recycled": []}
        for index, (constraint, before) in enumerate(zip(self.constraints, self.weights_before, strict=True)):
            layer = constraint.layer
            relaxed = constraint.with_relaxations(layer.weight)
            figures["frozen"].append(self.frozen[index].shape[1])
            figures["relaxed"].append(sum(map(len, constraint.relaxed)))
            figures["recycled"].append(
                float(((relaxed - layer.weight).norm() / (relaxed - before).norm()).square().nan_to_num())
            )
            layer.override = None
            if not self.keeps_relaxations:
                layer.weight.copy_(relaxed)
            elif constraint.relaxed:
                record[f"kept.offset.{index}"] = torch.block_diag(*(part.offset for part in constraint.relaxed))
                record[f"kept.basis.{index}"] = torch.cat([part.basis for part in constraint.relaxed], dim=1)
        self.kept[task.index] = record  # Batch norm's statistics are taken with the relaxations in place.
        return Outcome(record | super().end_task(task).record, figures)

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        added = [record[f"frozen.{layer}"] for layer in range(len(self.shared_layers(task)))]
        self.frozen = (
            [torch.cat(parts, dim=1) for parts in zip(self.frozen, added, strict=True)] if self.frozen else added
        )
        self.kept[task.index] = {name: tensor for name, tensor in record.items() if name.startswith("kept.")}

    def logits(self, inputs: Tensor, task: TaskInfo) -> Tensor:
        layers, kept = self.shared_layers(task), self.kept.get(task.index, {})
        overrides = []
        for index, layer in enumerate(layers):
            weight: Tensor = layer.weight
            if (basis := kept.get(f"kept.basis.{index}")) is not None:
                weight = torch.addmm(weight, weight @ basis @ kept[f"kept.offset.{index}"], basis.T)
            overrides.append(partial(layer.output, weight=weight))
        with overridden(layers, overrides):
            return super().logits(inputs, task)
