"""What is kept of each class in place of its images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora import subspace
from grlora.backbones import Tensors

RIDGE = 1e-3  # Added to the diagonal of each covariance for sampling.


def summarise(shared: Tensor, own: Tensor, labels: Tensor, classes: range) -> Tensors:
    """Means under the shared weight, and means and covariances under the task's own module.

    A covariance is kept as rows F with Σ = FᵀF, one for each eigenvector, so few images make few rows.
    """
    record = {
        "shared_means": torch.stack([shared[labels == label].mean(dim=0) for label in classes]),
        "own_means": torch.stack([own[labels == label].mean(dim=0) for label in classes]),
    }
    for label in classes:
        features = own[labels == label].double()
        energies, directions = subspace.principal((features - features.mean(dim=0)) / max(len(features) - 1, 1) ** 0.5)
        record[f"spread.{label}"] = (directions * energies.sqrt()).T.float()
    return record


class ClassStatistics:
    def __init__(self, width: int, device: torch.device) -> None:
        self.shared_means = torch.zeros(0, width, device=device)  # μ: (classes, width)
        self.own_means = torch.zeros(0, width, device=device)  # μ̂
        self.task_sizes: list[int] = []
        self.covariance_sum = torch.zeros(width, width, dtype=torch.float64, device=device)
        self._roots: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.shared_means)

    @property
    def task_of_class(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.task_sizes)).to(self.shared_means.device)

    def add(self, record: Tensors) -> None:
        self.task_sizes.append(len(record["own_means"]))
        for label in range(len(self), sum(self.task_sizes)):
            spread = record[f"spread.{label}"]
            self.covariance_sum += spread.double().T @ spread.double()
            # R with √RIDGE·I + RᵀR the symmetric root of Σ + RIDGE·I. Unlike other roots, it does not
            # depend on the signs of the eigenvectors, which rounding can flip.
            ridged = (spread.square().sum(dim=1, keepdim=True) + RIDGE).sqrt()
            self._roots.append(F.normalize(spread, dim=1) * (ridged - RIDGE**0.5).clamp(min=0).sqrt())
        self.shared_means = torch.cat([self.shared_means, record["shared_means"]])
        self.own_means = torch.cat([self.own_means, record["own_means"]])

    def deviations(self, count: int, generator: torch.Generator) -> Tensor:
        """(classes, count, width) draws from each class's N(0, Σ + RIDGE·I)."""
        means = self.own_means
        noise = torch.randn(len(self), count, means.shape[1], generator=generator, device=means.device)
        for draws, root in zip(noise, self._roots, strict=True):
            draws.addmm_(draws @ root.T, root, beta=RIDGE**0.5)
        return noise

    def drifts(self, tau: float) -> Tensor:
        """(classes, tasks, width): how each task's module is expected to move each class (equations 10, 11)."""
        unit = F.normalize(self.shared_means, dim=1)
        affinities = (unit @ unit.T / tau).split(self.task_sizes, dim=1)
        moves = (self.own_means - self.shared_means).split(self.task_sizes)
        return torch.stack([each.softmax(dim=1) @ move for each, move in zip(affinities, moves, strict=True)], dim=1)
