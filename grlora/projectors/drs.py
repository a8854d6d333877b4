"""LoRA-DRS's drift-resistant space, which GR-LoRA uses by default."""

import torch

from grlora.backbones import Tensors
from grlora.config import Positive, Section, setting
from grlora.projectors import subspace
from grlora.projectors.base import Energy, Layers, Projector, Sharing, epsilons


class Drs(Projector):
    """Share Π = gain · PPᵀ, where P spans the task's inputs with the earlier updates subtracted."""

    energy = Energy

    class Settings(Section):
        prefix, stage = "projector", "second"

        gain: Positive | None = setting(None, "Scales the `drs` projector; null is 1/√k for k directions.")

    def plan(self, layers: Layers, memory: list[Tensors]) -> Sharing:
        covariances = layers.subtracted_covariances()
        shares = epsilons(self.settings, len(covariances), layers.task)
        bases = [
            subspace.leading(*subspace.eigen(each), share) for each, share in zip(covariances, shares, strict=True)
        ]
        gains = [self.settings.gain or max(basis.shape[1], 1) ** -0.5 for basis in bases]
        shared = torch.stack([gain * basis @ basis.T for gain, basis in zip(gains, bases, strict=True)])
        return Sharing(shared, shared, frozen_dimensions=[basis.shape[0] - basis.shape[1] for basis in bases])
