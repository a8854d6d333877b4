"""One net for each task: no forgetting, and no transfer."""

import torch
from torch import nn

from grlora.backbones import Tensors
from grlora.config import Config
from grlora.data.stream import TaskInfo
from grlora.methods.small_net.base import SmallNetMethod


class SingleTask(SmallNetMethod):
    replaced = ()

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.shares_head = False

    def body(self, task: TaskInfo) -> nn.Module:
        if (name := f"body{task.index}") not in self.net:
            self.net[name] = self.new_body(task.torch_seed(self.config.seed, "body"))
        return self.net[name]

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        self.body(task)
        super().absorb(task, record)
