"""The head stage: class statistics, classifier alignment and routing. None of it changes the backbone."""

import torch.nn.functional as F
from torch import Tensor

COSINE_SCALE = 20.0


def cosine_logits(features: Tensor, head: Tensor) -> Tensor:
    return F.linear(F.normalize(features, dim=-1), COSINE_SCALE * F.normalize(head, dim=-1))
