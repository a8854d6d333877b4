"""GPM's frozen space as a projector for LoRA, alone and with IRGP's relaxation."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.projectors import subspace
from grlora.projectors.base import Energy, Layers, Projector, Sharing, epsilons
from grlora.projectors.relaxation import Penalty, Search


def frozen_bases(memory: list[Tensors]) -> list[Tensor]:
    return [torch.cat([task[str(layer)] for task in memory], dim=1) for layer in range(len(memory[0]))]


class Gpm(Projector):
    """The shared branch changes only inputs outside U, the space that earlier tasks used."""

    energy = Energy
    defaults: ClassVar = {"projector.epsilon": 0.95}

    def plan(self, layers: Layers, memory: list[Tensors]) -> Sharing:
        bases = frozen_bases(memory)
        identity = torch.eye(len(bases[0]), device=bases[0].device)
        free = torch.stack([subspace.outside(basis, identity) for basis in bases])
        return Sharing(free, splits_start=True, frozen_dimensions=[basis.shape[1] for basis in bases])

    def remember(self, layers: Layers, memory: list[Tensors]) -> Tensors:
        covariances = layers.covariances()
        bases = frozen_bases(memory) if memory else covariances[:, :, :0]
        shares = epsilons(self.settings, len(covariances), layers.task)
        return {
            str(layer): subspace.new_directions(bases[layer], subspace.as_rows(covariance), shares[layer])
            for layer, covariance in enumerate(covariances)
        }


class Irgp(Gpm):
    """The same, but the part of U that the new task's gradient needs may be rescaled."""

    search, penalty = Search, Penalty

    def plan(self, layers: Layers, memory: list[Tensors]) -> Sharing:
        return replace(super().plan(layers, memory), relaxable=frozen_bases(memory))
