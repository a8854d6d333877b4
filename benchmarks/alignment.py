"""Alignment with GMS against a multivariate normal built for each class and epoch: 200 classes, 768 dimensions."""

import torch
import torch.nn.functional as F
from common import measure

from grlora.heads import cosine_logits
from grlora.heads.alignment import Align, Gms, align
from grlora.heads.statistics import RIDGE, ClassStatistics, summarise

CLASSES, WIDTH, CPU = 200, 768, torch.device("cpu")
SETTINGS = Align(epochs=1)


def plain(head: torch.Tensor, means: torch.Tensor, covariances: list[torch.Tensor]) -> None:
    head = head.clone().requires_grad_()
    optimizer = torch.optim.SGD([head], SETTINGS.lr, 0.9, weight_decay=5e-4)
    labels = torch.arange(CLASSES).repeat_interleave(SETTINGS.samples)
    for _ in range(SETTINGS.epochs):
        normals = map(torch.distributions.MultivariateNormal, means, covariances)
        features = torch.cat([normal.sample((SETTINGS.samples, 2)) for normal in normals])  # For CA and for GMS.
        for batch in torch.randperm(len(labels)).split(SETTINGS.batch_size):
            optimizer.zero_grad()
            sum(
                F.cross_entropy(cosine_logits(term, head), labels[batch]) for term in features[batch].unbind(1)
            ).backward()
            optimizer.step()


def compare(images: int) -> None:
    labels = torch.arange(CLASSES).repeat_interleave(images)
    features, head = torch.randn(len(labels), WIDTH), torch.randn(CLASSES, WIDTH)
    statistics = ClassStatistics(WIDTH, CPU)
    for first in range(0, CLASSES, 20):
        statistics.add(summarise(features, features, labels, range(first, first + 20)))
    ours = measure(lambda: align(head, statistics, SETTINGS, Gms(), 0), CPU)
    covariances = [part.T.cov() + RIDGE * torch.eye(WIDTH) for part in features.split(images)]
    theirs = measure(lambda: plain(head, statistics.own_means, covariances), CPU)
    print(
        f"{images:3} images a class: an epoch takes {ours[0]:.1f} s against {theirs[0]:.1f} s, "
        f"{theirs[0] / ours[0]:.1f}x; peak {ours[1]:,.0f} MB against {theirs[1]:,.0f} MB"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1)])  # Its first use imports much of torch.
    for count in (30, 120, 500):  # As in CUB-200, ImageNet-R and CIFAR-100.
        compare(count)
