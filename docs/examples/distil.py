"""A method of your own: GR-LoRA, with a term that keeps features near those of the shared weight so far.

grlora study rank_sweep --set method=distil.py:Distil --space distil.weight=0,1,10
"""

import torch.nn.functional as F

from grlora.config import Section, Weight, setting
from grlora.methods import GrLora


class Distil(GrLora):
    shares_first_task = True  # Its own setting matters only from the second task.

    class Settings(Section):
        prefix = "distil"

        weight: Weight = setting(1.0, "The weight of feature distillation.", stage="second")

    def extra_loss(self, tokens, features, labels):
        loss = super().extra_loss(tokens, features, labels)  # GR-LoRA's own LMS.
        if not self.tasks:  # In the first task there is nothing to keep.
            return loss
        teacher = self.backbone.infer(tokens, self.weights)
        distance = 1 - F.cosine_similarity(features, teacher).mean()
        return loss + self.config.distil.weight * distance
