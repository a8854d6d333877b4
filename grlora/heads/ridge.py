"""Ridge regression onto one-hot labels, with the random features of RanPAC (McDonnell et al., 2023) as an option."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Positive, Section, setting
from grlora.heads.base import COSINE_SCALE, Head, Memory

PIECE = 4096
PENALTIES = torch.logspace(-6, 2, 17, dtype=torch.float64)


def _expanded(features: Tensor, tensors: Tensors) -> Tensor:
    return (features @ tensors["projection"]).relu() if "projection" in tensors else features


class Ridge(Head):
    """Its sums over the tasks give exactly the regression on all their features at once."""

    needs_covariances = False

    class Settings(Section):
        prefix, stage = "ridge", "head"

        features: int = setting(0, "Regress on so many random ReLU features; 0 takes the ViT's own.", ge=0, le=2**14)
        penalty: Positive | None = setting(
            None, "As a share of the Gram matrix's mean diagonal; null chooses by generalised cross-validation."
        )

    def observe(self, state: Tensors, features: Tensor, labels: Tensor) -> Tensors:
        count = self.config.of(Ridge.Settings).features
        if not state:
            width, generator = count or features.shape[1], torch.Generator().manual_seed(self.config.seed)
            gram = features.new_zeros(width, width, dtype=torch.float64)
            state = {"gram": gram, "sums": gram[:, :0], "images": gram.new_zeros(())}
            if count:
                state["projection"] = torch.randn(features.shape[1], count, generator=generator).to(features.device)
        classes = int(labels.max()) + 1
        gram, sums = state["gram"].clone(), F.pad(state["sums"], (0, classes - state["sums"].shape[1]))
        for part, targets in zip(features.split(PIECE), labels.split(PIECE), strict=True):
            rows = _expanded(part, state).double()
            gram.addmm_(rows.T, rows)
            sums = sums.addmm(rows.T, F.one_hot(targets, classes).double())
        return state | {"gram": gram, "sums": sums, "images": state["images"] + len(labels)}

    def fit(self, memory: Memory) -> Tensors:
        gram, sums, images = (memory.state[name] for name in ("gram", "sums", "images"))
        scale, penalty = gram.diagonal().mean().clamp(min=1e-12), self.config.of(Ridge.Settings).penalty
        if penalty is not None:
            return {"weights": torch.linalg.solve(gram + torch.diag((penalty * scale).expand(len(gram))), sums).float()}
        energies, directions = torch.linalg.eigh(gram)
        rotated, penalties = directions.T @ sums, scale * PENALTIES.to(gram.device)[:, None]
        inverses = 1 / (energies.clamp(min=0) + penalties)  # (penalties, features)
        residuals = images - (inverses * (2 - energies * inverses)) @ rotated.square().sum(dim=1)
        scores = residuals.clamp(min=1e-9) / (images - inverses @ energies).clamp(min=1e-9).square()
        return {"weights": (directions @ (inverses[scores.argmin(), :, None] * rotated)).float()}

    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        return COSINE_SCALE * _expanded(features, fitted) @ fitted["weights"]
