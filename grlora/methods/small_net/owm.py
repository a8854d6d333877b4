"""Orthogonal Weights Modification (Zeng, Chen, Cui and Yu, 2019)."""

from functools import partial

import torch

from grlora.backbones import Tensors
from grlora.config import Config, Positive, Section, setting
from grlora.data.stream import Task, TaskInfo
from grlora.errors import InputError
from grlora.methods.base import Outcome
from grlora.methods.small_net.gpm import ProjectedMethod
from grlora.projectors.base import per_layer

MOST_INPUTS = 2**14


class Owm(ProjectedMethod):
    """Gradients are multiplied by P = α(αI + C)⁻¹, where C holds the batch means of earlier tasks' inputs.

    That is the closed form of the paper's recursive least squares.
    """

    replaced = (*ProjectedMethod.replaced, "inputs.")

    class Settings(Section):
        prefix = "owm"

        alpha: Positive | list[Positive] = setting(
            0.1, "α: OWM protects input directions with much more energy than this; or one a layer."
        )

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.inputs: Tensors = {}  # Each layer's C.

    @classmethod
    def check(cls, config: Config) -> str:
        digest = super().check(config)
        if config.model.name == "mlp" and config.model.channels * config.model.image_size**2 > MOST_INPUTS:
            raise InputError(
                f"owm inverts a matrix of the MLP's inputs, up to {MOST_INPUTS:,}. Lower model.image_size."
            )
        per_layer(config.of(Owm.Settings).alpha, cls.layer_count(config), "owm.alpha")
        return digest

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        layers, projections = self.shared_layers(task), []
        for index, alpha in enumerate(per_layer(self.config.of(Owm.Settings).alpha, len(layers), "owm.alpha")):
            identity = torch.eye(layers[index].weight.shape[1], dtype=torch.float64, device=self.device)
            projector = torch.linalg.inv(identity + self.inputs.get(f"inputs.{index}", 0) / alpha)
            projections.append(partial(torch.mm, mat2=projector.float()))
        self.constrain(task, projections)

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        for layer in self.layers:
            layer.override = None
        sums = [layer.weight.new_zeros(2 * layer.weight.shape[1:]) for layer in self.layers]
        batches = task.train.split(self.config.train.batch_size)
        with self.watching(self.layers) as seen:
            for inputs, _ in task.train.batches(batches):
                self.active(inputs)
                for total, layer in zip(sums, self.layers, strict=True):
                    rows = layer.rows(seen[layer][0].mean(dim=0, keepdim=True))
                    total.addmm_(rows.T, rows, alpha=1 / (len(rows) * len(batches)))
        record = {f"inputs.{index}": total + self.inputs.get(f"inputs.{index}", 0) for index, total in enumerate(sums)}
        return Outcome(record | super().end_task(task).record, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.inputs = {name: tensor for name, tensor in record.items() if name.startswith("inputs.")}
