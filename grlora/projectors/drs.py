"""LoRA-DRS's drift-resistant space, which GR-LoRA uses by default."""

from typing import ClassVar

import torch

from grlora import subspace
from grlora.backbones import Tensors
from grlora.projectors.base import Layers, Projector, Sharing, epsilons


class Drs(Projector):
    """Share Π = gain · PPᵀ, where P spans the task's inputs with the earlier updates subtracted."""

    reads: ClassVar = {"projector.epsilon", "projector.epsilon_step", "projector.gain"}

    def plan(self, layers: Layers, memory: list[Tensors]) -> Sharing:
        covariances = layers.subtracted_covariances()
        shares = epsilons(self.settings, len(covariances), layers.task)
        bases = [
            subspace.leading(*subspace.eigen(each), share) for each, share in zip(covariances, shares, strict=True)
        ]
        gains = [self.settings.gain or max(basis.shape[1], 1) ** -0.5 for basis in bases]
        shared = torch.stack([gain * basis @ basis.T for gain, basis in zip(gains, bases, strict=True)])
        return Sharing(shared, shared, frozen_dimensions=[basis.shape[0] - basis.shape[1] for basis in bases])
