"""The tensors that a LoRA trains at one site, and how an update is divided among them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.adapters.learned import Learned
from grlora.backbones.low_rank import LowRank
from grlora.config import Config
from grlora.projectors import Sharing
from grlora.projectors.relaxation import Penalty, Relaxation


def _times(matrices: Tensor, rows: Tensor) -> Tensor:
    """(layers, targets, rank, width) rows, each times its layer's matrix. Broadcasting would copy the matrices."""
    return (rows.flatten(1, 2) @ matrices).view(rows.shape)


class Branches:
    """W + (B + B̂)(A + Â), and the relaxation if the projector allows one.

    Each tensor is stacked over layers and targets. `weights` is the part of W that is adapted.
    """

    def __init__(
        self,
        config: Config,
        weights: Tensor,
        rank: int,
        scale: float,
        sharing: Sharing | None,
        recycles: bool,
        random: np.random.Generator,
    ) -> None:
        layers, targets, outputs, inputs = weights.shape
        if sharing and sharing.outputs is not None and sharing.outputs.shape[-1] != outputs:
            # A projector of the inputs cannot act on the outputs of an MLP's layer. A's start is divided instead.
            sharing = replace(sharing, outputs=None, splits_start=True)
        self.config, self.sharing, self.scale = config, sharing, scale
        self.recycles = recycles and sharing is not None
        start = weights.new_tensor(random.uniform(-(inputs**-0.5), inputs**-0.5, (layers, targets, rank, inputs)))
        shared = _times(sharing.inputs, start) if sharing and sharing.splits_start else start
        self.a, self.a_hat = nn.Parameter(shared, False), nn.Parameter(start - shared, False)
        self.b, self.b_hat = (nn.Parameter(weights.new_zeros(layers, targets, outputs, rank), False) for _ in range(2))
        frozen = sharing.relaxable if sharing and sharing.relaxable else []
        self.relaxations = [
            [Relaxation(weight, basis) for weight in weights[layer]] for layer, basis in enumerate(frozen)
        ]

    def learned(self, trains_a: bool) -> dict[str, Learned]:
        """Projections act on the optimiser's update, because Adam's scaling leaves the subspace."""
        lr, sharing = self.config.train.lr, self.sharing
        learned = {"a": Learned(self.a, lr), "b": Learned(self.b, lr)}
        if sharing is not None:
            right = partial(_times, sharing.inputs)
            learned["a"] = Learned(self.a, lr, project=right)
            learned["a_hat"] = Learned(self.a_hat, lr, project=lambda update: update - right(update))
        if sharing is not None and sharing.outputs is not None:
            left = partial(_times, sharing.outputs.mT)
            learned["b"] = Learned(self.b, lr, project=lambda update: left(update.mT).mT)
            learned["b_hat"] = Learned(self.b_hat, lr, project=lambda update: update - left(update.mT).mT)
        fixed = (() if trains_a else ("a", "a_hat")) + (() if self.recycles else ("a_hat", "b_hat"))
        learned = {name: each for name, each in learned.items() if name not in fixed}
        for each in learned.values():
            each.tensor.requires_grad_()
        for layer, relaxations in enumerate(self.relaxations):
            for target, relaxation in enumerate(relaxations):
                if len(relaxation):
                    learned[f"scale.{layer}.{target}"] = Learned(relaxation.offset, lr, self.config.of(Penalty).beta)
        return learned

    def shared(self) -> LowRank:
        """BA."""
        return LowRank(self.scale * self.b, self.a)

    def whole(self) -> LowRank:
        """(B + B̂)(A + Â)."""
        return LowRank(self.scale * (self.b + self.b_hat), self.a + self.a_hat) if self.recycles else self.shared()

    def module(self) -> LowRank | None:
        """G = (B + B̂)(A + Â) − BA = B̂(A + Â) + BÂ, less a term that is zero."""
        if not self.recycles:
            return None
        through_b_hat = LowRank(self.scale * self.b_hat, self.a + self.a_hat).detach()
        through_a_hat = LowRank(self.scale * self.b, self.a_hat).detach()
        if not self.b_hat.requires_grad:
            return through_a_hat
        return through_b_hat + through_a_hat if self.a_hat.any() else through_b_hat

    def relaxed(self) -> LowRank | None:
        """W·V(S − I)Vᵀ, padded with zeros to the largest V."""
        flat = [relaxation for layer in self.relaxations for relaxation in layer]
        rank = max(map(len, flat), default=0)
        if not rank:
            return None
        ups, downs = zip(*(relaxation.factors() for relaxation in flat), strict=True)
        up = torch.stack([F.pad(each, (0, rank - each.shape[1])) for each in ups])
        down = torch.stack([F.pad(each, (0, 0, 0, rank - each.shape[0])) for each in downs])
        return LowRank(up.unflatten(0, self.a.shape[:2]), down.unflatten(0, self.a.shape[:2]))
