import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from grlora.projectors import subspace

seeds, shares, zetas = st.integers(0, 10**6), st.floats(0.3, 1.0), st.floats(0.1, 0.99)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def basis(seed, width, size):
    return torch.linalg.qr(normal(seed, width, width)).Q[:, :size]


@st.composite
def spaces(draw):
    width, seed = draw(st.integers(2, 12)), draw(seeds)
    return basis(seed, width, draw(st.integers(1, width))), basis(seed + 1, width, draw(st.integers(1, width)))


def greedy(frozen, wanted, zeta):
    """The paper's Algorithm 1: take the closest direction of what is left, while it is close enough."""
    rest, taken = frozen @ frozen.T, []
    while True:
        squared_cosines, directions = torch.linalg.eigh(rest @ wanted @ wanted.T @ rest)
        if squared_cosines[-1] < zeta**2:
            return torch.stack(taken, 1) if taken else frozen[:, :0]
        taken.append(directions[:, -1])
        rest = rest - torch.outer(taken[-1], taken[-1])


def cosines(directions, wanted):
    """The principal cosines, one for each column of `directions`."""
    overlap = directions.double().T @ wanted
    return torch.linalg.eigvalsh(overlap @ overlap.T).clamp(min=0).sqrt()


@given(spaces(), zetas)
def test_the_closed_form_search_equals_the_greedy_algorithm(pair, zeta):
    assume(((cosines(*pair) - zeta).abs() > 1e-4).all())
    relaxed, rest = subspace.split_by_angle(*pair, zeta)
    expected = greedy(*pair, zeta).float()
    assert torch.allclose(relaxed @ relaxed.T, expected @ expected.T, atol=1e-5)
    assert torch.allclose(relaxed @ relaxed.T + rest @ rest.T, (pair[0] @ pair[0].T).float(), atol=1e-5)


@given(spaces(), st.floats(1e-4, 1.0))
def test_theorem_3_3_no_more_is_relaxed_than_the_gradient_space_has(pair, zeta):
    assert subspace.split_by_angle(*pair, zeta)[0].shape[1] <= pair[1].shape[1]


@given(spaces(), zetas, seeds)
def test_theorem_3_4_the_relaxed_space_meets_criterion_9_and_no_larger_one_does(pair, zeta, seed):
    frozen, wanted = pair
    relaxed, rest = subspace.split_by_angle(frozen, wanted, zeta)
    assert (cosines(relaxed, wanted) >= zeta - 1e-4).all() and (cosines(rest, wanted) < zeta + 1e-4).all()
    size = relaxed.shape[1] + 1
    for attempt in range(10 * (size <= frozen.shape[1])):
        assert cosines(frozen @ basis(seed + attempt, frozen.shape[1], size), wanted).min() < zeta + 1e-4


@given(spaces(), st.integers(1, 20), shares, seeds)
def test_gpms_rule_adds_the_fewest_directions_that_reach_the_share(pair, count, share, seed):
    frozen = pair[0].float()
    rows = (normal(seed, count, len(frozen)) * normal(seed + 1, len(frozen))).float()
    added = subspace.new_directions(frozen, rows, share)
    grown = torch.cat([frozen, added], 1)
    assert torch.allclose(grown.T @ grown, torch.eye(grown.shape[1]), atol=1e-5)
    total, inside = rows.square().sum(), (rows @ frozen).square().sum()
    assert (rows @ grown).square().sum() >= (share - 1e-5) * total
    if added.shape[1]:
        best = torch.linalg.svdvals(rows - rows @ frozen @ frozen.T)[: added.shape[1] - 1]
        assert inside + best.square().sum() < (share + 1e-5) * total


@given(seeds, st.integers(1, 30))
def test_duplicates_constant_features_and_a_full_space_add_nothing_false(seed, copies):
    nothing, row = torch.zeros(8, 0), normal(seed, 1, 8).float()
    once = subspace.new_directions(nothing, row.expand(copies, -1), 1.0)
    assert once.shape == (8, 1)
    assert subspace.new_directions(once, row.expand(copies, -1), 1.0).shape == (8, 0)
    assert subspace.new_directions(nothing, torch.ones(copies, 8), 1.0).shape == (8, 1)
    assert subspace.new_directions(nothing, torch.zeros(copies, 8), 1.0).shape == (8, 0)
    full = basis(seed, 8, 8).float()
    assert subspace.new_directions(full, normal(seed, copies, 8).float(), 1.0).shape == (8, 0)
    no_gradient = subspace.leading(*subspace.principal(torch.zeros(copies, 8)), 0.9)
    assert subspace.split_by_angle(full, no_gradient, 0.5)[0].shape == (8, 0)
    assert subspace.split_by_angle(nothing, full, 0.5)[0].shape == (8, 0)


@pytest.mark.parametrize(("width", "count"), [(20, 7), (200, 0), (200, 60), (200, 170), (200, 200)])
def test_each_form_of_the_remover_is_the_dense_projector(width, count):
    torch.manual_seed(count)
    basis, rows = torch.linalg.qr(torch.randn(width, width)).Q[:, :count], torch.randn(5, width)
    assert torch.allclose(subspace.remover(basis)(rows), rows - rows @ basis @ basis.T, atol=1e-5)
