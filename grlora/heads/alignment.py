"""Classifier alignment with global mismatch suppression (GMS), on features drawn from class statistics."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, Count, Positive, Section, Weight, When, setting
from grlora.errors import InputError
from grlora.heads.base import COSINE_SCALE, Head, Memory, cosine_logits
from grlora.heads.statistics import ClassStatistics

MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
MOST_DRAWN_BYTES = 2**32

_ALIGNED = When("align.epochs=5", lambda values: values["align.epochs"])
_ROUTED = When(
    "align.epochs=5, in a method with modules", lambda values: values["align.epochs"] and "routing.kind" in values
)
_SUPPRESSED = When(
    "gms.weight=1, in a method with modules", lambda values: _ROUTED.holds(values) and values["gms.weight"]
)


class Align(Section):
    prefix, stage = "align", "head"

    epochs: int = setting(5, "Epochs of classifier alignment; 0 keeps the trained head.", ge=0, le=10**4)
    samples: Count = setting(256, "Features drawn for each class and term in an epoch.", when=_ALIGNED)
    batch_size: Count = setting(256, "Features for each term in a step.", when=_ALIGNED)
    lr: Positive = setting(0.01, "The alignment's SGD rate.", when=_ALIGNED)


class Gms(Section):
    prefix, stage = "gms", "head"

    weight: Weight = setting(1.0, "The weight of global mismatch suppression; 0 removes it and its cost.", when=_ROUTED)
    tau: Positive = setting(0.1, "τ, the temperature of the class affinities.", when=_SUPPRESSED)


class Votes(Section):
    prefix, stage = "head", "head"

    votes: Weight | None = setting(
        None, "The weight of a linear discriminant beside the cosine head; null is 0.1 after a shortlist, else 0."
    )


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


def align(head: Tensor, statistics: ClassStatistics, settings: Align, gms: Gms | None, seed: int) -> Tensor:
    """A copy of `head` trained on CA + gms.weight · GMS (equations 3, 12 and 13)."""
    device = head.device
    # Each term has its own generator, so that settings with and without GMS see the same CA samples.
    own_draws, mismatched_draws = (torch.Generator(device).manual_seed(seed + term) for term in range(2))
    head = head.detach().clone().requires_grad_()
    optimizer = torch.optim.SGD([head], settings.lr, MOMENTUM, weight_decay=WEIGHT_DECAY)
    drifts = statistics.drifts(gms.tau) if gms and gms.weight and len(statistics.task_sizes) > 1 else None
    labels = torch.arange(len(head), device=device).repeat_interleave(settings.samples)
    for epoch in range(settings.epochs):
        optimizer.param_groups[0]["lr"] = settings.lr * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        terms = [(1.0, draw_own(statistics, settings.samples, own_draws))]
        if gms and drifts is not None:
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


class AlignedCosine(Head):
    """The GR-LoRA paper's head: the trained cosine head, aligned on features drawn from each class's Gaussian."""

    alignment, suppression, voting = Align, Gms, Votes

    @classmethod
    def check(cls, config: Config, classes: int, width: int) -> None:
        settings, most = config.of(Align), MOST_DRAWN_BYTES // (4 * classes * width)
        if settings.epochs and settings.samples > most:
            raise InputError(
                f"align.samples={settings.samples} would draw more than the limit of 4 GiB at once. For "
                f"{classes} classes it can be up to {most:,}. For more samples, raise align.epochs."
            )

    def fit(self, memory: Memory) -> Tensors:
        if not (settings := self.config.of(Align)).epochs:
            return {"head": memory.trained_rows}
        gms = self.config.of(Gms) if memory.has_modules else None
        return {"head": align(memory.trained_rows, memory.statistics, settings, gms, memory.seed)}

    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        return cosine_logits(features, fitted["head"])

    def vote_weight(self, suggested: float) -> float:
        votes = self.config.of(Votes).votes
        return suggested if votes is None else votes
