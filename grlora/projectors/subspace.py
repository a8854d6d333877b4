"""Subspace maths for every projector. Bases hold orthonormal columns; the work is done in float64."""

from collections.abc import Callable

import torch
from torch import Tensor

from grlora.errors import DivergedError

# Energy below this share of the total is float32 rounding, not a direction of the data.
NOISE_FLOOR = 1e-10


def device_for(width: int, device: torch.device) -> torch.device:
    """Where to decompose. Narrow matrices take a CPU less time than waiting for a GPU does."""
    return device if width > 256 else torch.device("cpu")


def eigen(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The energies, largest first, and their directions as columns."""
    if not covariance.isfinite().all():
        raise DivergedError("Training diverged: a layer's statistics are not finite. Lower train.lr.")
    energies, directions = torch.linalg.eigh(covariance.double())
    return energies.flip(-1).clamp(min=0), directions.flip(-1)


def principal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """`eigen(rowsᵀ rows)` without the directions of no energy, through the smaller Gram matrix."""
    rows = rows.double()
    is_tall = rows.shape[0] >= rows.shape[1]
    energies, vectors = eigen(rows.T @ rows if is_tall else rows @ rows.T)
    kept = energies > NOISE_FLOOR * energies.sum()
    energies, vectors = energies[kept], vectors[:, kept]
    return energies, vectors if is_tall else rows.T @ vectors / energies.sqrt()


def as_rows(covariance: Tensor) -> Tensor:
    """Rows X with XᵀX equal to `covariance`."""
    energies, directions = eigen(covariance)
    return (directions * energies.sqrt()).T


def fewest(energies: Tensor, needed: Tensor, total: Tensor) -> int:
    """How many of the leading `energies` it takes to reach `needed`."""
    before = energies.cumsum(0) - energies
    return int(((before < needed - NOISE_FLOOR * total) & (energies > NOISE_FLOOR * total)).sum())


def leading(energies: Tensor, directions: Tensor, share: float) -> Tensor:
    """The fewest leading directions that hold `share` of the energy."""
    return directions[:, : fewest(energies, share * energies.sum(), energies.sum())].float()


def residual(basis: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The energies and directions of `rows` outside the span of `basis`."""
    basis, rows = basis.double(), rows.double()
    energies, directions = principal(rows - rows @ basis @ basis.T)
    room = basis.shape[0] - basis.shape[1]
    return energies[:room], directions[:, :room]


def orthogonalised(directions: Tensor, basis: Tensor) -> Tensor:
    """`directions` with what rounding left of `basis` in them removed."""
    basis = basis.double()
    return torch.linalg.qr(directions - basis @ (basis.T @ directions)).Q.float()


def new_directions(basis: Tensor, rows: Tensor, share: float) -> Tensor:
    """GPM's rule: the fewest directions that, added to `basis`, capture `share` of the rows' energy."""
    energies, directions = residual(basis, rows)
    total = rows.double().square().sum()
    count = fewest(energies, energies.sum() - (1 - share) * total, total)
    return orthogonalised(directions[:, :count], basis)


def outside(basis: Tensor, rows: Tensor) -> Tensor:
    """`rows` less their part in the span of `basis`."""
    return torch.addmm(rows, rows @ basis, basis.T, alpha=-1)


def remover(basis: Tensor) -> Callable[[Tensor], Tensor]:
    """`outside(basis, ·)` for many calls on a few rows, in whichever form is quickest."""
    width, count = basis.shape
    if width <= 128:  # Here a call costs more than its arithmetic.
        dense = outside(basis, torch.eye(width, device=basis.device))
        return lambda rows: rows.mm(dense)
    if 2 * count <= width:
        across = basis.T.contiguous()
        return lambda rows: rows.addmm(rows.mm(basis), across, alpha=-1)
    free = torch.linalg.qr(basis.double(), mode="complete").Q[:, count:].float().contiguous()
    across = free.T.contiguous()
    return lambda rows: rows.mm(free).mm(across)


def split_by_angle(frozen: Tensor, wanted: Tensor, zeta: float) -> tuple[Tensor, Tensor]:
    """IRGP's Algorithm 1 in closed form: the part V of `frozen` within cosine ζ of `wanted`, and the rest."""
    overlap = frozen.double().T @ wanted.double()
    squared_cosines, rotation = eigen(overlap @ overlap.T)
    count = int((squared_cosines >= zeta**2 - 1e-6).sum().clamp(max=wanted.shape[1]))
    rotated = (frozen.double() @ rotation).float()
    return rotated[:, :count], rotated[:, count:]
