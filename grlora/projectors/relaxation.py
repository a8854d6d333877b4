"""IRGP's relaxation of one weight: W + W·V(S − I)Vᵀ, for directions V of the frozen space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.config import Count, Section, Share, Weight, setting
from grlora.projectors import subspace
from grlora.runtime import distributed


class Search(Section):
    prefix, stage = "projector", "second"

    zeta: Share = setting(0.9, "ζ: a frozen direction is relaxed if its cosine with the gradient's space is ≥ ζ.")
    search_images: Count = setting(64, "Images behind the gradient of each search for directions to relax.")
    search_energy: Share | None = setting(None, "The share of that gradient's energy that is kept; null is ε.")


class Penalty(Section):
    prefix, stage = "projector", "second"

    beta: Weight = setting(1.0, "β, the weight of the penalty ‖S − I‖².")


class Relaxation:
    """Training never moves W inside the frozen space, so W·V is fixed for the task."""

    def __init__(self, weight: Tensor, frozen: Tensor) -> None:
        self._weight = weight.detach()
        self.remaining = frozen.to(subspace.device_for(len(frozen), frozen.device))  # U outside V.
        self.basis = frozen[:, :0]  # V: (inputs, relaxed)
        self.image = self._weight[:, :0]  # W·V: (outputs, relaxed)
        self.offset = frozen.new_zeros(0, 0)  # S − I

    def __len__(self) -> int:
        return self.basis.shape[1]

    def grow(self, directions: Tensor) -> None:
        """Add directions, extending S with the identity (the paper's equation 12)."""
        added = directions.shape[1]
        if added:
            self.basis = torch.cat([self.basis, directions], dim=1)
            self.image = self._weight @ self.basis
            self.offset = nn.Parameter(F.pad(self.offset.detach(), (0, added, 0, added)))

    def search(self, gradient: Tensor, energy: float, zeta: float) -> bool:
        """Relax the remaining directions within cosine ζ of the unprojected gradient's space, if any."""

        def split() -> tuple[Tensor, Tensor]:
            wanted = subspace.leading(*subspace.principal(gradient.to(self.remaining.device)), energy)
            return subspace.split_by_angle(self.remaining, wanted, zeta)

        found, self.remaining = distributed.from_first(split, self.remaining.device)
        self.grow(found.to(self.basis.device, non_blocking=True))
        return found.shape[1] > 0

    def factors(self) -> tuple[Tensor, Tensor]:
        """The change of W, as W·V(S − I) and Vᵀ."""
        return self.image @ self.offset, self.basis.T
