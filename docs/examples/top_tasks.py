"""A router of your own: try the modules of the tasks whose class means are nearest by cosine.

grlora train --set routing.kind=top_tasks.py:TopTasks --set routing.top=3
"""

import torch

from grlora.config import Count, Section, setting
from grlora.heads import Router, cosine_logits


class TopTasks(Router):
    needs_covariances = False

    class Settings(Section):
        prefix = "routing"

        top: Count = setting(2, "How many tasks' modules each image tries.")

    def choose(self, features, statistics):
        by_class = cosine_logits(features, statistics.shared_means)
        by_task = torch.stack([each.amax(dim=1) for each in by_class.split(statistics.task_sizes, dim=1)], dim=1)
        chosen = by_task.topk(min(self.config.routing.top, by_task.shape[1])).indices
        return torch.zeros_like(by_task, dtype=torch.bool).scatter(1, chosen, True)
