"""Classifier alignment with global mismatch suppression (GMS), on features drawn from class statistics."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.config.schema import Align, Gms
from grlora.heads import COSINE_SCALE
from grlora.heads.statistics import ClassStatistics

MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4


def draw_own(statistics: ClassStatistics, count: int, generator: torch.Generator) -> Tensor:
    """(classes, count, width): each class as its own module sees it."""
    return statistics.deviations(count, generator).add_(statistics.own_means[:, None])


def draw_mismatched(
    statistics: ClassStatistics, drifts: Tensor, count: int, epoch: int, generator: torch.Generator
) -> Tensor:
    """(classes, count, width): each class as the other tasks' modules see it, taking them in turn."""
    tasks, own = drifts.shape[1], statistics.task_of_class[:, None]
    turns = torch.arange(epoch * count, (epoch + 1) * count, device=drifts.device) % (tasks - 1)
    others = (own + 1 + turns) % tasks
    features = statistics.deviations(count, generator)
    for draws, centres, chosen in zip(features, statistics.shared_means[:, None] + drifts, others, strict=True):
        draws.add_(centres[chosen])
    return features


def align(head: Tensor, statistics: ClassStatistics, settings: Align, gms: Gms, seed: int) -> Tensor:
    """A copy of `head` trained on CA + gms.weight · GMS (equations 3, 12 and 13)."""
    device = head.device
    # Each term has its own generator, so that settings with and without GMS see the same CA samples.
    own_draws, mismatched_draws = (torch.Generator(device).manual_seed(seed + term) for term in range(2))
    head = head.detach().clone().requires_grad_()
    optimizer = torch.optim.SGD([head], settings.lr, MOMENTUM, weight_decay=WEIGHT_DECAY)
    drifts = statistics.drifts(gms.tau) if gms.weight and len(statistics.task_sizes) > 1 else None
    labels = torch.arange(len(head), device=device).repeat_interleave(settings.samples)
    for epoch in range(settings.epochs):
        optimizer.param_groups[0]["lr"] = settings.lr * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        terms = [(1.0, draw_own(statistics, settings.samples, own_draws))]
        if drifts is not None:
            terms.append((gms.weight, draw_mismatched(statistics, drifts, settings.samples, epoch, mismatched_draws)))
        terms = [(weight, F.normalize(drawn, dim=2, out=drawn).flatten(0, 1)) for weight, drawn in terms]
        for batch in torch.randperm(len(labels), generator=own_draws, device=device).split(settings.batch_size):
            rows, targets = COSINE_SCALE * F.normalize(head, dim=1), labels[batch]
            losses = [
                weight * F.cross_entropy(F.linear(drawn.index_select(0, batch), rows), targets)
                for weight, drawn in terms
            ]
            optimizer.zero_grad()
            torch.stack(losses).sum().backward()
            optimizer.step()
    return head.detach()
