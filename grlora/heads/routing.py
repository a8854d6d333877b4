"""Choose a task's module for an image whose task is not known."""

from typing import NamedTuple

import torch
from torch import Tensor

from grlora.config.schema import Routing
from grlora.heads import cosine_logits
from grlora.heads.statistics import ClassStatistics

SHRINKAGE = 0.1
# The discriminant is overconfident, so its class scores count this much beside the head's logits.
VOTE_WEIGHT = 0.1


class Discriminant:
    """Ranks the tasks from features under the shared weight. It does not use the head."""

    def __init__(self, statistics: ClassStatistics) -> None:
        pooled = statistics.covariance_sum / len(statistics)
        variance = pooled.diagonal().mean().clamp(min=1e-6)
        shrunk = (1 - SHRINKAGE) * pooled + SHRINKAGE * variance * torch.eye(len(pooled), device=pooled.device)
        means = statistics.shared_means.double()
        self.weights = torch.linalg.solve(shrunk, means.T)
        self.biases = -(means * self.weights.T).sum(dim=1) / 2
        self.task_sizes = list(statistics.task_sizes)

    def class_scores(self, features: Tensor) -> Tensor:
        return torch.addmm(self.biases, features.double(), self.weights).float()

    def shortlist(self, class_scores: Tensor, settings: Routing) -> Tensor:
        """(images, tasks): whether to try each module. A clear image gets one, and a doubtful one several."""
        scores = torch.stack([part.amax(dim=1) for part in class_scores.split(self.task_sizes, dim=1)], dim=1)
        best, tasks = scores.topk(min(settings.candidates, scores.shape[1]), dim=1)
        is_close = best >= best[:, :1] - settings.margin
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, tasks, is_close)


class Candidates(NamedTuple):
    """Features under the modules that were tried. None of it depends on the head."""

    features: Tensor  # (passes, width)
    rows: Tensor  # (images, tasks): where in `features` each pair is; -1 if it was not tried.
    votes: Tensor | float = 0.0  # Added to the chosen module's logits.

    def decide(self, head: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's label, its probability, and the module of least entropy that gave them (equation 8).

        The votes stay out of the probability. With few images a class, they would make it 1 for anything.
        """
        logits = cosine_logits(self.features, head).log_softmax(dim=1)
        entropies = -(logits.exp() * logits).sum(dim=1)
        modules = entropies[self.rows].masked_fill(self.rows < 0, torch.inf).argmin(dim=1)
        chosen = logits[self.rows.gather(1, modules[:, None])[:, 0]]
        labels = (chosen + self.votes).argmax(dim=1)
        return labels, chosen.gather(1, labels[:, None])[:, 0].exp(), modules
