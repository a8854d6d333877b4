"""Choose a task's module for an image whose task is not known."""

from typing import NamedTuple

import torch
from torch import Tensor

from grlora.config import Count, Section, Weight, setting
from grlora.heads.base import Router
from grlora.heads.statistics import ClassStatistics


class Exhaustive(Router):
    """Try every module, as the GR-LoRA paper does. It needs no pass under the shared weight."""

    needs_covariances = False

    def choose(self, features: Tensor, statistics: ClassStatistics) -> Tensor:
        return features.new_ones(len(features), len(statistics.task_sizes), dtype=torch.bool)


class Shortlist(Router):
    """Try the tasks that a linear discriminant finds likely: one for a clear image, and several for a doubtful one."""

    votes = 0.1  # The discriminant is overconfident.

    class Settings(Section):
        prefix, stage = "routing", "head"

        candidates: Count = setting(8, "The most modules that `shortlist` tries for an image.")
        margin: Weight = setting(6.0, "It tries those whose log-likelihood is this close to the best one's.")

    def choose(self, features: Tensor, statistics: ClassStatistics) -> Tensor:
        settings, by_class = self.config.of(Shortlist.Settings), statistics.discriminant.scores(features)
        scores = torch.stack([part.amax(dim=1) for part in by_class.split(statistics.task_sizes, dim=1)], dim=1)
        best, tasks = scores.topk(min(settings.candidates, scores.shape[1]), dim=1)
        is_close = best >= best[:, :1] - settings.margin
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, tasks, is_close)


class Candidates(NamedTuple):
    """Features under the modules that were tried. None of it depends on the head."""

    features: Tensor  # (passes, width)
    rows: Tensor  # (images, tasks): where in `features` each pair is; -1 if it was not tried.

    def decide(self, logits: Tensor, votes: Tensor | float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's label, its probability, and the module of least entropy that gave them (equation 8).

        The `votes` stay out of the probability. With few images a class, they would make it 1 for anything.
        """
        logits = logits.log_softmax(dim=1)
        entropies = -(logits.exp() * logits).nan_to_num().sum(dim=1)
        modules = entropies[self.rows].masked_fill(self.rows < 0, torch.inf).argmin(dim=1)
        chosen = logits[self.rows.gather(1, modules[:, None])[:, 0]]
        labels = (chosen + votes).argmax(dim=1)
        return labels, chosen.gather(1, labels[:, None])[:, 0].exp(), modules
