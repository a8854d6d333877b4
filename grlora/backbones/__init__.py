"""The networks: timm's ViTs with low-rank adapters, and the gradient-projection papers' small nets."""

from torch import Tensor

Tensors = dict[str, Tensor]
