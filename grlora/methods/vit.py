"""What the class-incremental methods on a pre-trained ViT have in common."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora import distributed, subspace
from grlora.backbones import Tensors
from grlora.backbones.low_rank import LowRank
from grlora.backbones.macs import count_macs
from grlora.backbones.pretrained import outline, weights_digest
from grlora.backbones.small_nets import SMALL_NETS
from grlora.backbones.vit import Backbone, Bank
from grlora.config import Config, keys_of
from grlora.config.schema import Routing
from grlora.data.stream import Task, TaskInfo, same_classes
from grlora.errors import InputError, listed
from grlora.heads import cosine_logits
from grlora.heads.alignment import align
from grlora.heads.routing import VOTE_WEIGHT, Candidates, Discriminant
from grlora.heads.statistics import ClassStatistics, summarise
from grlora.methods.base import Head, Learned, Method, Prediction

MOST_DRAWN_BYTES = 2**32


class VitMethod(Method):
    """A shared weight W, optionally a module G_t for each task, a cosine head and class statistics."""

    family = "vit"
    has_modules: ClassVar[bool] = False
    trains_backbone: ClassVar[bool] = False

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.backbone = Backbone(config, device, self.trains_backbone)
        self.weights = self.backbone.pretrained
        self.maths_device = subspace.device_for(self.backbone.width, device)
        self.modules: list[LowRank | None] = []
        self.statistics = ClassStatistics(self.backbone.model.num_features, device)
        self.head = self.statistics.own_means  # No rows yet.

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        keys = super().reads(config) - {"model.channels", "eval.batch_norm"} | {"align.epochs"}
        if config.align.epochs:
            keys |= keys_of("align")
            if cls.has_modules:
                keys |= keys_of("gms") if config.gms.weight else {"gms.weight"}
        if cls.has_modules:
            keys |= keys_of("routing") if config.routing.kind == "shortlist" else {"routing.kind"}
        return keys

    @classmethod
    def check(cls, config: Config) -> str:
        if config.model.name in SMALL_NETS or config.data.stream == "permuted":
            raise InputError(
                f"method={config.method} learns new classes on a ViT, so it cannot run with "
                f"model.name={config.model.name} and data.stream={config.data.stream}. Choose another preset or method."
            )
        width = outline(config.model.name, config.model.image_size).embed_dim
        if config.lora.rank > width:
            raise InputError(f"lora.rank={config.lora.rank} is more than the backbone's width, {width}.")
        return weights_digest(config.model)

    @classmethod
    def check_stream(cls, config: Config, tasks: Sequence[TaskInfo]) -> None:
        names = [name for task in tasks for name in task.class_names]
        repeated = {names[first] for place, first in enumerate(same_classes(tasks)) if first != place}
        if repeated and config.data.stream != "domains":
            raise InputError(
                f"Several of data.datasets have the classes {listed(sorted(repeated), 5)}, and an image would be wrong "
                "unless its folder were guessed too. If they are the same classes, set data.stream=domains. "
                "If not, rename them."
            )
        most = MOST_DRAWN_BYTES // (4 * len(names) * outline(config.model.name, config.model.image_size).num_features)
        if "align.samples" in cls.reads(config) and config.align.samples > most:
            raise InputError(
                f"align.samples={config.align.samples} would draw more than the limit of 4 GiB at once. For "
                f"{len(names)} classes it can be up to {most:,}. For more samples, raise align.epochs."
            )

    @classmethod
    def conditions(cls, config: Config, workers: int, is_on_gpu: bool) -> dict[str, Any]:
        return {"device": "GPU (bf16)" if is_on_gpu else "CPU (fp32)"} if config.train.precision == "auto" else {}

    def begin_task(self, task: Task) -> None:
        self.task = task
        rows = task.random(self.config.seed, "head").normal(0, 0.02, (len(task.class_names), self.head.shape[1]))
        self.new_rows = nn.Parameter(self.head.new_tensor(rows))

    def learned(self) -> dict[str, Learned]:
        return {"head": Learned(self.new_rows, self.config.train.head_lr)}

    def loss_over_all_classes(self, features: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(cosine_logits(features, torch.cat([self.head, self.new_rows])), labels)

    def task_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        if len(self.new_rows) == 1:  # Alone, one class would have nothing to be told from.
            return self.loss_over_all_classes(features, labels)
        return F.cross_entropy(cosine_logits(features, self.new_rows), labels - self.task.first)

    def covariances(self, task: Task, weights: Tensor) -> Tensor:
        """(layers, width, width): the uncentred covariance of each attention layer's input, over all tokens."""
        backbone = self.backbone
        sums = torch.zeros(backbone.layers, backbone.width, backbone.width, dtype=torch.float64, device=self.device)

        def observe(layer: int, inputs: Tensor) -> None:
            sums[layer] += inputs.T @ inputs

        with torch.no_grad():
            for inputs, _ in task.train.shard(self.config.train.batch_size):
                backbone.features(backbone.embed(inputs), weights, observe=observe)
        return distributed.total(sums).to(self.maths_device) / len(task.train)

    def class_record(self, task: Task, weights: Tensor, module: LowRank | None) -> Tensors:
        """The task's head rows and class statistics, from its images without augmentation."""
        parts = []
        for inputs, labels in task.train.shard(self.config.eval.batch_size):
            tokens = self.backbone.embed(inputs)
            shared = self.backbone.infer(tokens, weights)
            own = shared if module is None else self.backbone.infer(tokens, weights, module)
            parts.append((shared.cpu(), own.cpu(), labels.cpu()))
        everyones = [part for worker in distributed.gather(parts) for part in worker]
        shared, own, labels = (torch.cat(column).to(self.maths_device) for column in zip(*everyones, strict=True))
        return {"head": self.new_rows.detach(), **summarise(shared, own, labels, range(task.first, task.stop))}

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        if shared := LowRank.from_named(record, "shared"):
            self.weights = self.backbone.merged(self.weights, shared)
        self.modules.append(LowRank.from_named(record, "module"))
        self.head = torch.cat([self.head, record["head"]])
        if "own_means" in record:
            self.statistics.add(record)
        self.tasks.append(task)
        for stale in ("discriminant", "bank"):
            self.__dict__.pop(stale, None)

    @cached_property
    def bank(self) -> Bank:
        return self.backbone.bank(self.modules)

    @cached_property
    def discriminant(self) -> Discriminant:
        return Discriminant(self.statistics)

    def fit_head(self, config: Config) -> Tensors:
        gms = config.gms if self.has_modules else config.gms.model_copy(update={"weight": 0})
        seed = self.tasks[-1].torch_seed(config.seed, "align")
        return {"head": align(self.head, self.statistics, config.align, gms, seed)}

    def _exhaustive(self, tokens: Tensor) -> Candidates:
        modules = self.modules if self.has_modules else [None]
        features = torch.cat([self.backbone.infer(tokens, self.weights, module) for module in modules])
        return Candidates(features, torch.arange(len(features), device=self.device).view(len(modules), -1).T)

    def _shortlisted(self, tokens: Tensor, settings: Routing) -> Candidates:
        shared = self.backbone.infer(tokens, self.weights)
        scores = self.discriminant.class_scores(shared)
        tried = self.discriminant.shortlist(scores, settings)
        # A task without a module is seen under the shared weight, and that pass is already made.
        rows = torch.where(tried, torch.arange(len(tokens), device=self.device)[:, None], -1)
        images, chosen = (tried & self.bank.is_present).nonzero().unbind(dim=1)
        if not len(images):
            return Candidates(shared, rows, VOTE_WEIGHT * scores)
        rows[images, chosen] = len(tokens) + torch.arange(len(images), device=self.device)
        own = self.backbone.infer_each(tokens, self.weights, self.bank, images, chosen)
        return Candidates(torch.cat([shared, own]), rows, VOTE_WEIGHT * scores)

    @torch.no_grad()
    def predict(self, inputs: Tensor, heads: Sequence[Head], task: TaskInfo | None) -> list[Prediction]:
        tokens, routing = self.backbone.embed(inputs), heads[0].config.routing
        is_shortlisted = self.has_modules and routing.kind == "shortlist" and len(self.modules) > 1
        candidates = self._shortlisted(tokens, routing) if is_shortlisted else self._exhaustive(tokens)
        predictions = []
        for head in heads:
            labels, confidences, modules = candidates.decide(head.tensors["head"])
            routed = modules if self.has_modules else None
            predictions.append(Prediction(labels, confidences, len(candidates.features), routed))
        return predictions

    def macs(self, image: Tensor) -> tuple[int, int]:
        backbone = self.backbone
        with backbone.autocast():
            plain = count_macs(lambda: backbone.model(image))
        return plain, count_macs(lambda: backbone.features(backbone.embed(image), self.weights, self.modules[-1]))
