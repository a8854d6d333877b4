"""What the LoRA methods have in common: each task trains a low-rank update, which is then merged or kept."""

import torch
from torch import Tensor

from grlora.adapters import Lora, LoraSettings
from grlora.backbones.low_rank import Update
from grlora.backbones.pretrained import require_plain_mlp, weightless_model
from grlora.backbones.vit import Backbone, Weights
from grlora.config import Config
from grlora.data.stream import Task
from grlora.errors import InputError
from grlora.methods.base import Learned, Outcome
from grlora.methods.vit.base import VitMethod


class LoraMethod(VitMethod):
    """By itself: a new LoRA for each task, which is merged into the shared weight. `lora` is the current task's."""

    lora_settings = LoraSettings

    def build_backbone(self) -> Backbone:
        return Backbone(self.config, self.device, self.config.of(LoraSettings).targets)

    @classmethod
    def check(cls, config: Config) -> str:
        digest, settings = super().check(config), config.of(LoraSettings)
        model = weightless_model(config.model.name, config.model.image_size)
        if settings.rank > model.embed_dim:
            raise InputError(f"lora.rank={settings.rank} is more than the backbone's width, {model.embed_dim}.")
        if {"fc1", "fc2"} & {*settings.targets}:
            require_plain_mlp(model, config.model.name)
        return digest

    def new_lora(self, task: Task) -> Lora:
        """Called at the start of each task."""
        return Lora(self.config, self.backbone, self.weights, task.random(self.config.seed, "lora"))

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.lora = self.new_lora(task)

    def learned_lora(self) -> dict[str, Learned]:
        return self.lora.learned()

    def learned(self) -> dict[str, Learned]:
        # A first task of one class has nothing to tell apart.
        return super().learned() | self.learned_lora() if self.task.stop > 1 else {}

    def training_weights(self) -> Weights:
        return self.weights

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        tokens = self.backbone.embed(inputs)
        features = self.backbone.features(tokens, self.training_weights(), self.lora.whole() + self.lora.relaxed())
        return self.task_loss(features, labels) + self.extra_loss(tokens, features, labels)

    def extra_loss(self, tokens: Tensor, features: Tensor, labels: Tensor) -> Tensor | float:
        """Called at each step, for a term to add to the task's cross-entropy.

        Args:
            tokens: (images, tokens, width), the batch as `backbone.features` and `backbone.infer` take it.
            features: (images, width), under the weights that are being trained.
            labels: (images,), each one's place among all the classes so far.

        Returns:
            A mean over the batch. Under DDP the batch is this worker's part, and the means are averaged.
        """
        return 0.0

    def loss_under(self, weights: Weights, inputs: Tensor, labels: Tensor) -> Tensor:
        """The task's cross-entropy alone, with no gradient into the LoRA."""
        update = (self.lora.whole() + self.lora.relaxed()).detach()
        return self.task_loss(self.backbone.features(self.backbone.embed(inputs), weights, update), labels)

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss_under(self.training_weights(), inputs, labels)

    @torch.no_grad()
    def end_task(self, task: Task) -> Outcome:
        shared, module = self.lora.shared() + self.lora.relaxed(), self.lora.module()
        record = shared.named("shared") | module.named("module")
        record |= self.class_record(task, self.backbone.merged(self.weights, shared), module)
        return Outcome(record, self._layer_figures(shared, module))

    def _layer_figures(self, shared: Update, module: Update) -> dict[str, list[float]]:
        """Dimensions are the first adapted site's."""
        first, none = next(iter(self.lora.sites.values())), [0.0] * self.backbone.layers
        kept, recycled = (
            torch.stack([each.dense().square().sum(dim=(1, 2, 3)) for each in part.values()]).sum(dim=0)
            for part in (shared, module or shared)
        )
        return {
            "frozen": list(first.sharing.frozen_dimensions)
            if first.sharing and first.sharing.frozen_dimensions
            else none,
            "relaxed": [sum(map(len, layer)) / len(layer) for layer in first.relaxations] or none,
            "recycled": (recycled / (kept + recycled)).nan_to_num().tolist() if module else none,
        }
