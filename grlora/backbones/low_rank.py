"""Weight updates kept as two thin factors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors


@dataclass(frozen=True)
class LowRank:
    """The update `up @ down` for every adapted weight of a ViT."""

    up: Tensor  # (layers, targets, width, rank)
    down: Tensor  # (layers, targets, rank, width)

    def __add__(self, other: "LowRank | None") -> "LowRank":
        if other is None:
            return self
        return LowRank(torch.cat([self.up, other.up], dim=-1), torch.cat([self.down, other.down], dim=-2))

    def dense(self) -> Tensor:
        return self.up @ self.down

    def padded(self, rank: int) -> "LowRank":
        missing = rank - self.up.shape[-1]
        return LowRank(F.pad(self.up, (0, missing)), F.pad(self.down, (0, 0, 0, missing)))

    def detach(self) -> "LowRank":
        return LowRank(self.up.detach(), self.down.detach())

    def named(self, name: str) -> Tensors:
        return {f"{name}.up": self.up.detach(), f"{name}.down": self.down.detach()}

    @classmethod
    def from_named(cls, tensors: Tensors, name: str) -> "LowRank | None":
        return cls(tensors[f"{name}.up"], tensors[f"{name}.down"]) if f"{name}.up" in tensors else None
