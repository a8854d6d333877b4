"""Choose a task's module for an image whose task is not known."""

import torch
from torch import Tensor

from grlora.heads.statistics import ClassStatistics

SHRINKAGE = 0.1


class Discriminant:
    """Ranks the tasks from features under the shared weight. It does not use the head."""

    def __init__(self, statistics: ClassStatistics) -> None:
        pooled = statistics.covariance_sum / len(statistics)
        variance = pooled.diagonal().mean().clamp(min=1e-6)
        shrunk = (1 - SHRINKAGE) * pooled + SHRINKAGE * variance * torch.eye(
            len(pooled), device=pooled.device
        )
        means = statistics.shared_means.double()
        self.weights = torch.linalg.solve(shrunk, means.T)
        self.biases = -(means * self.weights.T).sum(dim=1) / 2
        self.task_sizes = list(statistics.task_sizes)

    def class_scores(self, features: Tensor) -> Tensor:
        return torch.addmm(self.biases, features.double(), self.weights)

    def shortlist(self, features: Tensor, candidates: int) -> Tensor:
        """(images, tasks): whether to try each module on each image."""
        scores = torch.stack(
            [part.amax(dim=1) for part in self.class_scores(features).split(self.task_sizes, 1)], 1
        )
        best = scores.topk(min(candidates, scores.shape[1]), dim=1).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)


def least_entropy(logits: Tensor, tried: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's probabilities under its module of least entropy, and that module (equation 8).

    `logits` holds one row for each true entry of `tried`, which is (images, tasks), in row order.
    """
    log_probabilities = logits.log_softmax(dim=1)
    entropies = torch.full(tried.shape, torch.inf, device=logits.device)
    entropies[tried] = -(log_probabilities.exp() * log_probabilities).sum(dim=1)
    modules = entropies.argmin(dim=1)
    rows = (tried.flatten().cumsum(0) - 1).view(tried.shape).gather(1, modules[:, None])[:, 0]
    return log_probabilities[rows].exp(), modules
