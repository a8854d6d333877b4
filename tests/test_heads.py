import math

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny
from reference_gr_lora import logits
from sklearn.covariance import shrunk_covariance

from grlora.heads.alignment import Align, Gms, align, draw_mismatched, draw_own
from grlora.heads.routing import Shortlist
from grlora.heads.statistics import ClassStatistics, summarise
from grlora.testing import CPU, assert_near

WIDTH, TASKS = 6, [range(0, 2), range(2, 5), range(5, 6)]
COUNTS = [40, 3, 1, 12, 5, 9]  # More images than dimensions, fewer, and one.


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(scope="module")
def made():
    random, labels = generator(), torch.repeat_interleave(torch.tensor(COUNTS))
    shared = torch.randn(len(labels), WIDTH, generator=random) + 2 * torch.randn(6, WIDTH, generator=random)[labels]
    own = shared @ torch.randn(WIDTH, WIDTH, generator=random) / 2
    statistics = ClassStatistics(WIDTH, CPU)
    for classes in TASKS:
        statistics.add(summarise(shared, own, labels, classes))
    covariances = [own[labels == c].T.cov() if COUNTS[c] > 1 else torch.zeros(WIDTH, WIDTH) for c in range(6)]
    return statistics, covariances, summarise(shared, own, labels, range(6))


def mismatched_mean(statistics, label, task, tau):
    """Equations 10 and 11."""
    mu, own = statistics.shared_means, statistics.own_means
    weights = [math.exp(F.cosine_similarity(mu[c], mu[label], dim=0) / tau) for c in TASKS[task]]
    return mu[label] + sum(w / sum(weights) * (own[c] - mu[c]) for w, c in zip(weights, TASKS[task], strict=True))


def test_covariances_are_exact_and_low_rank(made):
    _, covariances, record = made
    for label, covariance in enumerate(covariances):
        spread = record[f"spread.{label}"]
        assert len(spread) == min(COUNTS[label] - 1, WIDTH)
        assert_near(spread.T @ spread, covariance, 1e-5)


def test_draws_have_each_classs_mean_and_ridged_covariance(made):
    statistics, covariances, _ = made
    for draws, mean, covariance in zip(
        draw_own(statistics, 100_000, generator()), statistics.own_means, covariances, strict=True
    ):
        assert_near(draws.mean(0), mean, 0.01)
        assert_near(draws.T.cov(), covariance + 1e-3 * torch.eye(WIDTH), 0.02)


def test_mismatched_draws_cover_the_other_tasks_evenly(made):
    statistics = made[0]
    centres = draw_mismatched(statistics, statistics.drifts(0.3), 4, 0, generator()) - statistics.deviations(
        4, generator()
    )
    for label in range(6):
        others = [mismatched_mean(statistics, label, task, 0.3) for task in range(3) if label not in TASKS[task]]
        assert [sum(torch.allclose(centre, mean, atol=1e-4) for centre in centres[label]) for mean in others] == [2, 2]


def test_alignment_is_sgd_on_ca_plus_weighted_gms(made):
    statistics, start = made[0], torch.randn(6, WIDTH, generator=generator())
    kept = start.clone()
    aligned = align(start, statistics, Align(epochs=3, samples=8, batch_size=16), Gms(weight=0.7, tau=0.2), 5)

    head, velocity, labels = start.clone().requires_grad_(), 0, torch.arange(6).repeat_interleave(8)
    own_draws, other_draws = generator(5), generator(6)
    for epoch in range(3):
        own = draw_own(statistics, 8, own_draws).flatten(0, 1)
        other = draw_mismatched(statistics, statistics.drifts(0.2), 8, epoch, other_draws).flatten(0, 1)
        for batch in torch.randperm(48, generator=own_draws).split(16):
            loss = F.cross_entropy(logits(own[batch], head), labels[batch]) + 0.7 * F.cross_entropy(
                logits(other[batch], head), labels[batch]
            )
            velocity = 0.9 * velocity + torch.autograd.grad(loss, head)[0] + 5e-4 * head.detach()
            head = (head - 0.01 * (1 + math.cos(math.pi * epoch / 3)) / 2 * velocity).detach().requires_grad_()
    assert_near(aligned - start, head - start)
    assert torch.equal(start, kept)


def test_the_shortlist_takes_the_tasks_of_the_nearest_classes_by_mahalanobis_distance(made):
    statistics, covariances, _ = made
    precision = torch.from_numpy(shrunk_covariance(torch.stack(covariances).mean(0).numpy(), 0.1)).inverse()
    features = 2 * torch.randn(50, WIDTH, generator=generator())
    offsets = features[:, None] - statistics.shared_means
    distances = (offsets @ precision * offsets).sum(2)
    nearest = torch.stack([distances[:, classes].amin(1) for classes in TASKS], 1)
    expected = ((nearest - nearest.amin(1, keepdim=True)) / 2 <= 4) & (nearest < nearest.amax(1, keepdim=True))
    tried = Shortlist(tiny(routing__candidates=2, routing__margin=4)).choose(features, statistics)
    assert torch.equal(tried, expected) and set(tried.sum(1).tolist()) == {1, 2}
