"""The heads that need no alignment, against scikit-learn and their equations; and what all heads share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import start, tiny
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from grlora.heads import ClassStatistics, Memory
from grlora.heads.ridge import PENALTIES
from grlora.heads.statistics import summarise
from grlora.loop import Report, run
from grlora.loop.run import learn
from grlora.methods import VitMethod
from grlora.methods.base import FittedHead
from grlora.plan.builtin import HEADS
from grlora.store.folder import Folder
from grlora.testing import CPU, assert_near, train, without_timing

RANDOM = torch.Generator().manual_seed(0)
LABELS = torch.arange(5).repeat_interleave(12)
FEATURES = (
    torch.randn(60, 7, generator=RANDOM) @ torch.randn(7, 7, generator=RANDOM)
    + torch.randn(5, 7, generator=RANDOM)[LABELS]
)
QUERIES = 2 * torch.randn(9, 7, generator=RANDOM)


def fitted(kind, **changes):
    """The head's logits for the queries, and its tensors, after two tasks."""
    config = tiny(head__kind=kind, **changes)
    head, statistics, state = config.parts["head.kind"](config), ClassStatistics(7, CPU), {}
    for classes in (range(2), range(2, 5)):
        chosen = (classes.start <= LABELS) & (classes.stop > LABELS)
        statistics.add(summarise(FEATURES, FEATURES, LABELS, classes))
        state = head.observe(state, FEATURES[chosen], LABELS[chosen])
    tensors = state | head.fit(Memory(statistics, torch.empty(0), state, False, 0))
    return head.logits(QUERIES, tensors), tensors


def test_prototypes_are_the_class_means_by_cosine():
    assert_near(
        fitted("prototypes")[0], 20 * F.cosine_similarity(QUERIES[:, None], FEATURES.view(5, 12, 7).mean(1), dim=2)
    )


def test_the_discriminant_is_scikit_learns():
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(FEATURES.numpy(), LABELS.numpy())
    scores = (
        (theirs.decision_function(QUERIES.numpy()) - np.log(0.2)) * 11 / 12
    )  # Its covariances are over n, not n − 1.
    assert_near(fitted("discriminant", discriminant__shrinkage=0.3)[0], torch.from_numpy(scores))


def test_fecam_is_the_mahalanobis_distance_under_shrunk_correlations():
    distances = []
    for features in FEATURES.view(5, 12, 7):
        covariance, identity = features.T.cov(), torch.eye(7)
        shrunk = covariance + 2 * covariance.diag().mean() * identity
        offsets = F.normalize(QUERIES) - F.normalize(features.mean(0), dim=0)
        distances.append((offsets @ (shrunk / shrunk.diag().outer(shrunk.diag()).sqrt()).inverse() * offsets).sum(1))
    assert_near(fitted("fecam", fecam__shrinkage=2)[0], -10 * torch.stack(distances, dim=1))


@pytest.mark.parametrize("count", [0, 40, 100])
@pytest.mark.parametrize("penalty", [0.5, None])
def test_ridge_over_the_tasks_is_one_regression_on_all_of_them(count, penalty):
    logits, tensors = fitted("ridge", ridge__features=count, ridge__penalty=penalty)
    rows, queries = (
        (each @ tensors["projection"]).relu().double() if count else each.double() for each in (FEATURES, QUERIES)
    )
    targets, scale = F.one_hot(LABELS).double(), rows.square().sum(0).mean()

    def cross_validated(share):
        hat = rows @ (rows.T @ rows + share * scale * torch.eye(rows.shape[1])).inverse() @ rows.T
        return (targets - hat @ targets).square().sum() / (60 - hat.trace()) ** 2

    alpha = float((penalty or min(PENALTIES, key=cross_validated)) * scale)
    assert_near(
        logits, 20 * torch.from_numpy(Ridge(alpha, fit_intercept=False).fit(rows, targets).predict(queries)), 1e-3
    )


@pytest.mark.parametrize("method", ["gr-lora", "lora-drs", "frozen"])
def test_all_heads_share_one_training_and_equal_separate_runs(method, tmp_path, monkeypatch):
    configs = [tiny(method, head__kind=kind, eval__every=2) for kind in HEADS]
    alone = [train(config, tmp_path / str(index)) for index, config in enumerate(configs)]
    monkeypatch.setattr(VitMethod, "begin_task", None)  # The heads are added to a finished training.
    together = [event for event in run(configs, Folder.at(tmp_path / "0"), CPU) if isinstance(event, Report)][
        -1
    ].results
    assert list(map(without_timing, together)) == list(map(without_timing, alone))
    assert len({result["metrics"]["last"] for result in together}) > 2


@pytest.mark.parametrize(
    ("method", "routing"), [("lora-drs", {}), ("gr-lora", {"routing__kind": "exhaustive"}), ("single-lora", {})]
)
def test_any_method_can_have_the_discriminants_votes_or_none(method, routing):
    learner, stream = start(tiny(method, **routing))
    for task in stream:
        learn(learner, task, stream)
    inputs, configs = (
        next(stream[1].test.shard(99))[0],
        [tiny(method, head__votes=votes, **routing) for votes in (0, 1e6)],
    )
    plain, voted = learner.predict(inputs, [FittedHead(each, learner.fit_head(each)) for each in configs], None)
    shared = learner.backbone.infer(learner.backbone.embed(inputs), learner.weights)
    assert torch.equal(voted.labels, learner.statistics.discriminant.scores(shared).argmax(1))
    assert not torch.equal(plain.labels, voted.labels)
