"""Interference-free LoRA (Liang and Li, 2024)."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from grlora.adapters import Lora, LoraSettings
from grlora.backbones import Tensors
from grlora.data.stream import Task
from grlora.methods.base import Learned
from grlora.methods.vit.projecting import ProjectingMethod
from grlora.projectors import Projector, subspace
from grlora.projectors.base import Energy
from grlora.projectors.gpm import Gpm, frozen_bases
from grlora.runtime import distributed

# The length of a row of A under LoRA's usual uniform start, so that the same rates suit both.
ROW_LENGTH = 3**-0.5


class InfLora(ProjectingMethod):
    """A is fixed to the task's main input directions outside U, the space of earlier tasks. Only B is trained."""

    energy = Energy
    defaults: ClassVar = {"align.epochs": 0, "projector.epsilon": 0.95, "projector.epsilon_step": 0.005}

    def build_projector(self) -> Projector:
        return Gpm(self.config)  # It only keeps U.

    def _directions(self, covariances: Tensor, memory: list[Tensors]) -> Tensor:
        """(layers, rank, inputs). Rows are zero where U leaves fewer directions than the rank."""
        bases = frozen_bases(memory) if memory else covariances[:, :, :0]
        rows = covariances.new_zeros(len(covariances), self.config.of(LoraSettings).rank, covariances.shape[1])
        for layer, covariance in enumerate(covariances):
            directions = subspace.residual(bases[layer], subspace.as_rows(covariance))[1].T[: rows.shape[1]]
            rows[layer, : len(directions)] = directions
        return ROW_LENGTH * rows

    @torch.no_grad()
    def new_lora(self, task: Task) -> Lora:
        lora = super().new_lora(task)
        for site, branches in lora.sites.items():
            find = partial(self._directions, self.covariances(task, self.weights, site), self.memory[site])
            branches.a.copy_(distributed.from_first(find, self.device)[:, None])
        return lora

    def learned_lora(self) -> dict[str, Learned]:
        return self.lora.learned(trains_a=False)
