"""The lower bound: one LoRA that learns each task in turn, with nothing against forgetting."""

from typing import ClassVar

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.backbones.low_rank import LowRank
from grlora.config import Config, keys_of
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Learned, Outcome
from grlora.methods.lora_branches import Branches
from grlora.methods.vit import VitMethod


class SequentialLora(VitMethod):
    defaults: ClassVar = {"align.epochs": 0}
    replaced = ("lora.",)
    lora: LowRank | None = None

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        return super().reads(config) | keys_of("lora")

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        adapted = self.weights[:, self.backbone.targets]
        self.branches = Branches(self.config, adapted, None, False, task.random(self.config.seed, "lora"))
        if self.lora:
            self.branches.a.copy_(self.lora.down)
            self.branches.b.copy_(self.lora.up / self.branches.scale)

    def learned(self) -> dict[str, Learned]:
        return super().learned() | self.branches.learned(trains_a=True) if self.task.stop > 1 else {}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        backbone = self.backbone
        return self.task_loss(
            backbone.features(backbone.embed(inputs), backbone.pretrained, self.branches.shared()), labels
        )

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        lora = self.branches.shared()
        weights = self.backbone.merged(self.backbone.pretrained, lora)
        return Outcome(lora.named("lora") | self.class_record(task, weights, None), {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.lora = LowRank.from_named(record, "lora")
        if self.lora:
            self.weights = self.backbone.merged(self.backbone.pretrained, self.lora)
