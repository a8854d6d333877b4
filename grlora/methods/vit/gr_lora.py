"""GR-LoRA (Lin, Wan and Yang), its efficient variant, and the Single LoRA of its ablation."""

from typing import Literal

import torch
from torch import Tensor

from grlora.config import Section, Weight, When, setting
from grlora.data.stream import Task
from grlora.methods.base import Learned, Outcome
from grlora.methods.vit.base import RouterChoice
from grlora.methods.vit.lora import LoraMethod
from grlora.methods.vit.lora_drs import LoraDrs


class Lms(Section):
    prefix, stage = "lms", "second"

    weight: Weight = setting(1.0, "The weight of local mismatch suppression; 0 removes it and its cost.")


class LmsReach(Section):
    prefix, stage = "lms", "second"

    trains: Literal["all", "head"] = setting(
        "all",
        "What LMS trains: BA and the head, as in the paper, or the head alone, which is cheaper.",
        when=When("lms.weight=1", lambda values: values["lms.weight"]),
    )


class Modular(LoraMethod):
    """Each task keeps a module. Local mismatch suppression (LMS) trains under an old one, as routing may err."""

    router_choice, lms = RouterChoice, Lms

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.old_modules = task.random(self.config.seed, "lms")

    def mismatched_features(self, tokens: Tensor, task: int) -> Tensor:
        """(images, width): the features under an earlier task's module."""
        with torch.no_grad():
            return self.backbone.features(tokens, self.weights, self.modules[task])

    def extra_loss(self, tokens: Tensor, features: Tensor, labels: Tensor) -> Tensor | float:
        if not (self.modules and (weight := self.config.of(Lms).weight)):
            return 0.0
        mismatched = self.mismatched_features(tokens, int(self.old_modules.integers(len(self.modules))))
        return weight * self.loss_over_all_classes(mismatched, labels)


class GrLora(Modular, LoraDrs):
    """What the projector keeps out of the shared weight is recycled into the task's own module."""

    lms_reach = LmsReach

    def mismatched_features(self, tokens: Tensor, task: int) -> Tensor:
        """Under W + BA + G_j. LMS must send no gradient into S, which would cost much accuracy."""
        update = self.lora.shared() + self.modules[task] + self.lora.relaxed().detach()
        with torch.set_grad_enabled(self.config.of(LmsReach).trains == "all"):
            return self.backbone.features(tokens, self.weights, update)


class EfficientGrLora(GrLora):
    """E-GR-LoRA: A keeps its random start."""

    def learned_lora(self) -> dict[str, Learned]:
        return self.lora.learned(trains_a=False)


class SingleLora(Modular):
    """Nothing is shared: each task has its own LoRA on the pre-trained weights."""

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        module = self.lora.shared()
        return Outcome(module.named("module") | self.class_record(task, self.weights, module), {})
