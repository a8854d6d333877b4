"""Weight updates kept as two thin factors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors

# A block's linear layers. Queries, keys and values share an input, so they are the three parts of one site.
SITES = ("qkv", "proj", "fc1", "fc2")


def site_name(site: str, name: str) -> str:
    """The name under which a site's tensor is stored. Format 1 had only `qkv`, which has no prefix."""
    return name if site == "qkv" else f"{site}.{name}"


@dataclass(frozen=True)
class LowRank:
    """The update `up @ down` for one site's adapted weights, in every layer."""

    up: Tensor  # (layers, targets, outputs, rank)
    down: Tensor  # (layers, targets, rank, inputs)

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


class Update(dict[str, LowRank]):
    """A low-rank update of a whole ViT, by site. An empty one changes nothing."""

    def __add__(self, other: "Update") -> "Update":
        return Update(other | {site: part + other.get(site) for site, part in self.items()})

    def detach(self) -> "Update":
        return Update({site: part.detach() for site, part in self.items()})

    def named(self, name: str) -> Tensors:
        """Its factors, as entries of a task's record."""
        return {
            f"{name}.{site_name(site, side)}": getattr(part, side).detach()
            for site, part in self.items()
            for side in ("up", "down")
        }

    @classmethod
    def from_named(cls, tensors: Tensors, name: str) -> "Update":
        keys = {site: [f"{name}.{site_name(site, side)}" for side in ("up", "down")] for site in SITES}
        return cls({site: LowRank(tensors[up], tensors[down]) for site, (up, down) in keys.items() if up in tensors})
