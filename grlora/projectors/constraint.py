"""Hold a small net's layer to the space outside its frozen inputs, at little cost for each step."""

from typing import Any

import torch
from torch import Tensor

from grlora import subspace
from grlora.models.small_nets import Layer
from grlora.projectors.relaxation import Relaxation


class _ProjectedLinear(torch.autograd.Function):
    """x(W + W·V(S − I)Vᵀ)ᵀ. Projecting the few rows of x costs less than projecting W's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, constraint: "Constraint", *offsets: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.frozen, ctx.relaxed = constraint.frozen, [(part, x @ part.basis) for part in constraint.relaxed]
        y = x @ weight.T
        for part, coordinates in ctx.relaxed:
            y.addmm_(coordinates @ part.offset.T, part.image.T)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = dy @ weight if ctx.needs_input_grad[0] else None
        doffsets = []
        for part, coordinates in ctx.relaxed:
            pulled = dy @ part.image
            doffsets.append(pulled.T @ coordinates)
            if dx is not None:
                dx.addmm_(pulled @ part.offset, part.basis.T)
        return dx, dy.T @ subspace.outside(ctx.frozen, x), None, *doffsets


class Constraint:
    """A layer's `override` while it learns a task: its weight gets no gradient inside `frozen`."""

    def __init__(self, layer: Layer, frozen: Tensor) -> None:
        self.layer, self.frozen = layer, frozen
        self.relaxations: list[Relaxation] = []

    @property
    def relaxed(self) -> list[Relaxation]:
        return [relaxation for relaxation in self.relaxations if len(relaxation)]

    def project(self, update: Tensor) -> Tensor:
        return subspace.outside(self.frozen, update)

    def with_relaxations(self, weight: Tensor) -> Tensor:
        for relaxation in self.relaxed:
            weight = torch.addmm(weight, *relaxation.factors())
        return weight

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.layer.kernel:
            return _ProjectedLinear.apply(inputs, self.layer.weight, self, *(part.offset for part in self.relaxed))
        # A convolution has more patches than filters, so here the gradient is the cheaper one to project.
        weight = self.layer.weight.view_as(self.layer.weight)
        if torch.is_grad_enabled():
            weight.register_hook(self.project)
        return self.layer.output(inputs, self.with_relaxations(weight))
