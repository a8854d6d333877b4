"""The lower bound: one LoRA that learns each task in turn, with nothing against forgetting."""

from typing import ClassVar

import torch

from grlora.adapters import Lora
from grlora.backbones import Tensors
from grlora.backbones.low_rank import Update
from grlora.backbones.vit import Weights
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Outcome
from grlora.methods.vit.lora import LoraMethod


class SequentialLora(LoraMethod):
    defaults: ClassVar = {"align.epochs": 0}
    replaced = ("lora.",)
    so_far = Update()

    @torch.no_grad()
    def new_lora(self, task: Task) -> Lora:
        lora = super().new_lora(task)
        for site, earlier in self.so_far.items():
            lora.sites[site].a.copy_(earlier.down)
            lora.sites[site].b.copy_(earlier.up / lora.sites[site].scale)
        return lora

    def training_weights(self) -> Weights:
        return self.backbone.pretrained

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        update = self.lora.shared()
        weights = self.backbone.merged(self.backbone.pretrained, update)
        return Outcome(update.named("lora") | self.class_record(task, weights), {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.so_far = Update.from_named(record, "lora")
        self.weights = self.backbone.merged(self.backbone.pretrained, self.so_far)
