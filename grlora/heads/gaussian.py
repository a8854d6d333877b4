"""Heads in closed form, from the classes' means and covariances."""

import torch
import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Positive, Section, Share, setting
from grlora.heads.base import COSINE_SCALE, Head, Memory, cosine_logits
from grlora.heads.statistics import SHRINKAGE, Discriminant


class Prototypes(Head):
    """The nearest class mean by cosine, as in SimpleCIL (Zhou et al., 2023)."""

    needs_covariances = False

    def fit(self, memory: Memory) -> Tensors:
        return {"head": memory.statistics.own_means}

    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        return cosine_logits(features, fitted["head"])


class LinearDiscriminant(Head):
    """Gaussians that share the classes' pooled covariance, with equal priors."""

    class Settings(Section):
        prefix, stage = "discriminant", "head"

        shrinkage: Share = setting(SHRINKAGE, "How far the pooled covariance moves toward a multiple of the identity.")

    def fit(self, memory: Memory) -> Tensors:
        statistics, settings = memory.statistics, self.config.of(LinearDiscriminant.Settings)
        return Discriminant.of(statistics.own_means, statistics.pooled, settings.shrinkage)._asdict()

    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        return Discriminant(fitted["weights"], fitted["biases"]).scores(features)


class Fecam(Head):
    """FeCAM (Goswami et al., 2023): Mahalanobis distance between unit vectors, under each class's own correlations.

    A ViT's features can be negative, so there is no Tukey transform. After layer norm they nearly sum to a constant,
    and the paper's shrinkage off the diagonal would then leave the matrix singular, so there is none of that either.
    """

    class Settings(Section):
        prefix, stage = "fecam", "head"

        shrinkage: Positive = setting(3.0, "γ: each covariance gains γ times its mean variance on its diagonal.")

    def fit(self, memory: Memory) -> Tensors:
        statistics, gamma = memory.statistics, self.config.of(Fecam.Settings).shrinkage
        width = statistics.own_means.shape[1]
        identity = torch.eye(width, dtype=torch.float64, device=statistics.own_means.device)
        whiteners = []
        for label in range(len(statistics)):
            covariance = statistics.covariance(label)
            variance = covariance.diagonal().mean().clamp(min=1e-6)
            shrunk = covariance + gamma * variance * identity
            deviations = shrunk.diagonal().sqrt()
            root = torch.linalg.cholesky(shrunk / deviations / deviations[:, None])
            whiteners.append(torch.linalg.solve_triangular(root, identity, upper=False).float())
        return {"means": F.normalize(statistics.own_means, dim=1), "whiteners": torch.stack(whiteners)}

    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        unit, pairs = F.normalize(features, dim=1), zip(fitted["means"], fitted["whiteners"], strict=True)
        distances = [F.linear(unit - mean, whitener).square().sum(dim=1) for mean, whitener in pairs]
        return -COSINE_SCALE / 2 * torch.stack(distances, dim=1)  # Under no correlation, this is the cosine head's.
