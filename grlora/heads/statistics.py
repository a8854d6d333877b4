"""What is kept of each class in place of its images."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors
from grlora.projectors import subspace

RIDGE = 1e-3  # Added to the diagonal of each covariance for sampling.
SHRINKAGE = 0.1
SPREAD = "spread."  # The key prefix of the classes' covariances in a task's record.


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
        record[f"{SPREAD}{label}"] = (directions * energies.sqrt()).T.float()
    return record


class Discriminant(NamedTuple):
    """The linear discriminant of Gaussians with one covariance and equal priors."""

    weights: Tensor  # (width, classes), float64
    biases: Tensor

    @classmethod
    def of(cls, means: Tensor, pooled: Tensor, shrinkage: float) -> "Discriminant":
        variance = pooled.diagonal().mean().clamp(min=1e-6)
        shrunk = (1 - shrinkage) * pooled + shrinkage * variance * torch.eye(len(pooled), device=pooled.device)
        weights = torch.linalg.solve(shrunk, means.double().T)
        return cls(weights, -(means.double() * weights.T).sum(dim=1) / 2)

    def scores(self, features: Tensor) -> Tensor:
        """(images, classes) log-likelihoods, up to a constant for each image."""
        return torch.addmm(self.biases, features.double(), self.weights).float()


class ClassStatistics:
    """The classes so far, in the order in which they were learnt.

    Attributes:
        shared_means: (classes, width), μ: each class's mean under the shared weight as it was after its task.
        own_means: (classes, width), μ̂: the same under its task's module. Covariances are under that too.
        task_sizes: The number of classes in each task.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.shared_means = torch.zeros(0, width, device=device)
        self.own_means = torch.zeros(0, width, device=device)
        self.task_sizes: list[int] = []
        self.covariance_sum = torch.zeros(width, width, dtype=torch.float64, device=device)
        self._roots: list[Tensor] = []
        self._spreads: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.shared_means)

    @property
    def task_of_class(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.task_sizes)).to(self.shared_means.device)

    def add(self, record: Tensors) -> None:
        self.__dict__.pop("discriminant", None)
        self.task_sizes.append(len(record["own_means"]))
        for label in range(len(self), sum(self.task_sizes)):
            if (spread := record.get(f"{SPREAD}{label}")) is None:  # A saved model omits what its head does not need.
                continue
            self._spreads.append(spread)
            self.covariance_sum += spread.double().T @ spread.double()
            # R with √RIDGE·I + RᵀR the symmetric root of Σ + RIDGE·I. Unlike other roots, it does not
            # depend on the signs of the eigenvectors, which rounding can flip.
            ridged = (spread.square().sum(dim=1, keepdim=True) + RIDGE).sqrt()
            self._roots.append(F.normalize(spread, dim=1) * (ridged - RIDGE**0.5).clamp(min=0).sqrt())
        self.shared_means = torch.cat([self.shared_means, record["shared_means"]])
        self.own_means = torch.cat([self.own_means, record["own_means"]])

    def covariance(self, label: int) -> Tensor:
        """(width, width), float64."""
        return self._spreads[label].double().T @ self._spreads[label].double()

    @property
    def pooled(self) -> Tensor:
        """(width, width), float64: the mean of the classes' covariances."""
        return self.covariance_sum / len(self)

    @cached_property
    def discriminant(self) -> Discriminant:
        """For features under the shared weight."""
        return Discriminant.of(self.shared_means, self.pooled, SHRINKAGE)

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
