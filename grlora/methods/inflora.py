"""Interference-free LoRA (Liang and Li, 2024)."""

from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from grlora import distributed, subspace
from grlora.config import Config
from grlora.data.stream import Task
from grlora.methods.gr_lora import LoraDrs
from grlora.projectors import Projector
from grlora.projectors.gpm import Gpm, frozen_bases

# The length of a row of A under LoRA's usual uniform start, so that the same rates suit both.
ROW_LENGTH = 3**-0.5


class InfLora(LoraDrs):
    """A is fixed to the task's main input directions outside U, the space of earlier tasks. Only B is trained."""

    defaults: ClassVar = {"align.epochs": 0, "projector.epsilon": 0.95, "projector.epsilon_step": 0.005}
    trains_a = False
    has_projector = False  # No update is projected.

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        return super().reads(config) | Gpm.reads

    @cached_property
    def projector(self) -> Projector:
        """It only keeps U."""
        return Gpm(self.config.projector)

    def _directions(self, covariances: Tensor) -> Tensor:
        """(layers, rank, width). Rows are zero where U leaves fewer directions than the rank."""
        bases = frozen_bases(self.memory) if self.memory else covariances[:, :, :0]
        rows = covariances.new_zeros(len(covariances), self.config.lora.rank, self.backbone.width)
        for layer, covariance in enumerate(covariances):
            directions = subspace.residual(bases[layer], subspace.as_rows(covariance))[1].T[: rows.shape[1]]
            rows[layer, : len(directions)] = directions
        return ROW_LENGTH * rows

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        covariances = self.covariances(task, self.weights)
        self.branches.a.copy_(distributed.from_first(lambda: self._directions(covariances), self.device)[:, None])
