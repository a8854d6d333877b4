"""Slow Learner with Classifier Alignment (Zhang, Wang, Kang, Chen and Wei, 2023)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from grlora.backbones import Tensors
from grlora.backbones.vit import Backbone
from grlora.config import Config
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Learned, Outcome
from grlora.methods.vit.base import VitMethod


class Slca(VitMethod):
    """The whole backbone is fine-tuned, at a far lower rate than the head."""

    defaults: ClassVar = {"train.optimizer": "sgd", "train.momentum": 0.9, "train.lr": 1e-4, "train.head_lr": 1e-2}
    replaced = ("backbone.",)
    ignores: ClassVar = {"train.compile"}

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.weights = {"qkv": nn.Parameter(self.weights["qkv"])}
        own = self.backbone.other_parameters().items()
        self.tensors = {f"backbone.{name}": each.requires_grad_() for name, each in own} | {
            "backbone.qkv": self.weights["qkv"]
        }

    def build_backbone(self) -> Backbone:
        return Backbone(self.config, self.device, is_trained=True)

    def learned(self) -> dict[str, Learned]:
        slow = {name: Learned(tensor, self.config.train.lr) for name, tensor in self.tensors.items()}
        return super().learned() | slow if self.task.stop > 1 else {}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.task_loss(self.backbone.features(self.backbone.embed(inputs), self.weights), labels)

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        return Outcome(self.tensors | self.class_record(task, self.weights), {})

    @torch.no_grad()
    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        for name in self.tensors.keys() & record.keys():
            self.tensors[name].copy_(record[name])
