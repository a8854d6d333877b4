"""What the class-incremental methods on a pre-trained ViT have in common."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.backbones import Tensors, kernels
from grlora.backbones.low_rank import Update
from grlora.backbones.macs import count_macs
from grlora.backbones.pretrained import weightless_model, weights_digest
from grlora.backbones.small_nets import SMALL_NETS
from grlora.backbones.vit import Backbone, Bank, Weights
from grlora.config import Config, Section, setting
from grlora.data.stream import Task, TaskInfo, same_classes
from grlora.errors import InputError, listed
from grlora.heads import ClassStatistics, Head, Memory, cosine_logits
from grlora.heads.routing import Candidates, Exhaustive
from grlora.heads.statistics import SPREAD, summarise
from grlora.methods.base import FittedHead, Learned, Method, Prediction
from grlora.projectors import subspace
from grlora.runtime import distributed


class HeadChoice(Section):
    prefix, stage = "head", "head"

    kind: str = setting("cosine", "`cosine`, `prototypes`, `discriminant`, `ridge`, `fecam`, or your own.")


class RouterChoice(Section):
    prefix, stage = "routing", "head"

    kind: str = setting("shortlist", "Try the likeliest modules (`shortlist`) or all (`exhaustive`); or your own.")


class VitMethod(Method):
    """A shared weight W, a cosine head that is trained with it, and class statistics from which any head is fitted.

    Attributes:
        weights: W, as the tasks so far have left it.
        modules: For each task, the update G_t that it is seen under. A method that fills these has a `RouterChoice`.
        head: (classes, width), the earlier tasks' rows of the cosine head. This task trains `new_rows`.
    """

    family = "vit"
    head_choice = HeadChoice
    ignores: ClassVar = {"model.channels", "eval.batch_norm"}

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.backbone = self.build_backbone()
        self.weights: Weights = self.backbone.pretrained
        self.maths_device = subspace.device_for(self.backbone.width, device)
        self.modules: list[Update] = []
        self.statistics = ClassStatistics(self.backbone.model.num_features, device)
        self.head = self.statistics.own_means  # No rows yet.

    def build_backbone(self) -> Backbone:
        return Backbone(self.config, self.device)

    @property
    def has_modules(self) -> bool:
        return "routing.kind" in self.config.parts

    @classmethod
    def check(cls, config: Config) -> str:
        if config.model.name in SMALL_NETS or config.data.stream == "permuted":
            raise InputError(
                f"method={config.method} learns new classes on a ViT, so it cannot run with "
                f"model.name={config.model.name} and data.stream={config.data.stream}. Choose another preset or method."
            )
        weightless_model(config.model.name, config.model.image_size)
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
        config.parts["head.kind"].check(
            config, len(names), weightless_model(config.model.name, config.model.image_size).num_features
        )

    @classmethod
    def unneeded(cls, config: Config) -> tuple[str, ...]:
        users = [config.parts[key] for key in ("head.kind", "routing.kind") if key in config.parts]
        return () if any(part.needs_covariances for part in users) else (SPREAD,)

    def begin_task(self, task: Task) -> None:
        self.task = task
        rows = task.random(self.config.seed, "head").normal(0, 0.02, (len(task.class_names), self.head.shape[1]))
        self.new_rows = nn.Parameter(self.head.new_tensor(rows))

    def learned(self) -> dict[str, Learned]:
        return {"head": Learned(self.new_rows, self.config.train.head_lr)}

    def loss_over_all_classes(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of (images, width) features over all the classes so far."""
        return F.cross_entropy(cosine_logits(features, torch.cat([self.head, self.new_rows])), labels)

    def task_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of (images, width) features over the task's own classes."""
        if len(self.new_rows) == 1:  # Alone, one class would have nothing to be told from.
            return self.loss_over_all_classes(features, labels)
        return F.cross_entropy(cosine_logits(features, self.new_rows), labels - self.task.first)

    def covariances(self, task: Task, weights: Weights, site: str = "qkv") -> Tensor:
        """(layers, inputs, inputs): the uncentred covariance of a site's input in each layer, over all tokens."""
        backbone, width = self.backbone, weights[site].shape[-1]
        sums = torch.zeros(backbone.layers, width, width, dtype=torch.float64, device=self.device)

        def observe(seen: str, layer: int, inputs: Tensor) -> None:
            if seen == site:
                sums[layer] += kernels.gram(inputs)

        with torch.no_grad():
            for inputs, _ in task.train.shard(self.config.eval.batch_size):
                backbone.infer(backbone.embed(inputs), weights, observe=observe)
        return distributed.total(sums).to(self.maths_device) / len(task.train)

    def infer(self, tokens: Tensor, weights: Weights, module: Update) -> Tensor:
        """Every pass for statistics and prediction, but those of a shortlist. Override it to add insertions."""
        return self.backbone.infer(tokens, weights, module)

    def _features_under(self, task: Task, weights: Weights, modules: Sequence[Update]) -> list[Tensor]:
        """The training images' features under each module, without augmentation, and then their labels."""
        parts = []
        for inputs, labels in task.train.shard(self.config.eval.batch_size):
            tokens = self.backbone.embed(inputs)
            parts.append([*(self.infer(tokens, weights, module) for module in modules), labels])
        return self._gathered(parts)

    def _gathered(self, batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Each column of all the workers' batches."""
        on_host = [[each.cpu() for each in batch] for batch in batches]
        everyones = [batch for worker in distributed.gather(on_host) for batch in worker]
        return [torch.cat(column).to(self.maths_device) for column in zip(*everyones, strict=True)]

    def class_record(self, task: Task, weights: Weights, module: Update | None = None) -> Tensors:
        """The entries that every record needs: the task's head rows, and its class statistics under `weights`."""
        *features, labels = self._features_under(task, weights, [Update(), module] if module else [Update()])
        statistics = summarise(features[0], features[-1], labels, range(task.first, task.stop))
        return {"head": self.new_rows.detach(), **statistics}

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        self.weights = self.backbone.merged(self.weights, Update.from_named(record, "shared"))
        self.modules.append(Update.from_named(record, "module"))
        self.head = torch.cat([self.head, record["head"]])
        # In format 1, `frozen` stored only its head, whose rows are the means.
        self.statistics.add({"own_means": record["head"], "shared_means": record["head"]} | record)
        self.tasks.append(task)
        self.__dict__.pop("bank", None)

    @cached_property
    def bank(self) -> Bank:
        return self.backbone.bank(self.modules)

    def observes(self, config: Config) -> bool:
        return config.parts["head.kind"].observe is not Head.observe

    def observation(self, task: Task) -> Tensors:
        features, labels = self._features_under(task, self.weights, self.modules[-1:])
        return {"features": features, "labels": labels}

    def observe(self, config: Config, state: Tensors, observation: Tensors) -> Tensors:
        features, labels = (observation[name].to(self.device) for name in ("features", "labels"))
        return dict(config.parts["head.kind"](config).observe(state, features, labels))

    def fit_head(self, config: Config, state: Tensors | None = None) -> Tensors:
        seed = self.tasks[-1].torch_seed(config.seed, "align")
        memory = Memory(self.statistics, self.head, state or {}, self.has_modules, seed)
        return dict(config.parts["head.kind"](config).fit(memory))

    def _exhaustive(self, tokens: Tensor) -> Candidates:
        modules = self.modules if self.has_modules else [Update()]
        features = torch.cat([self.infer(tokens, self.weights, module) for module in modules])
        return Candidates(features, torch.arange(len(features), device=self.device).view(len(modules), -1).T)

    def _shortlisted(self, tokens: Tensor, config: Config) -> Candidates:
        """The first of its features are those under the shared weight."""
        shared = self.infer(tokens, self.weights, Update())
        tried = config.parts["routing.kind"](config).choose(shared, self.statistics)
        # A task without a module is seen under the shared weight, and that pass is already made.
        rows = torch.where(tried, torch.arange(len(tokens), device=self.device)[:, None], -1)
        images, chosen = (tried & self.bank.is_present).nonzero().unbind(dim=1)
        if not len(images):
            return Candidates(shared, rows)
        rows[images, chosen] = len(tokens) + torch.arange(len(images), device=self.device)
        own = self.backbone.infer_each(tokens, self.weights, self.bank, images, chosen)
        return Candidates(torch.cat([shared, own]), rows)

    @torch.no_grad()
    def predict(self, inputs: Tensor, heads: Sequence[FittedHead], task: TaskInfo | None) -> list[Prediction]:
        tokens, router = self.backbone.embed(inputs), heads[0].config.parts.get("routing.kind", Exhaustive)
        is_shortlisted = router is not Exhaustive and len(self.modules) > 1
        candidates = self._shortlisted(tokens, heads[0].config) if is_shortlisted else self._exhaustive(tokens)
        has_shared = is_shortlisted or not self.has_modules or not self.modules[0]
        votes = router.votes if is_shortlisted else 0.0
        return self._decided(candidates, heads, votes, None if has_shared else tokens)

    def _decided(
        self, candidates: Candidates, heads: Sequence[FittedHead], votes: float = 0.0, tokens: Tensor | None = None
    ) -> list[Prediction]:
        """Each head's choice. Give `tokens` unless the candidates' first features are under the shared weight."""
        predictions, scores, images = [], None, len(candidates.rows)
        for fitted in heads:
            head = fitted.config.parts["head.kind"](fitted.config)
            weight = head.vote_weight(votes)
            if weight and scores is None:
                shared = candidates.features[:images] if tokens is None else self.infer(tokens, self.weights, Update())
                scores = self.statistics.discriminant.scores(shared)
            logits = head.logits(candidates.features, fitted.tensors)
            labels, confidences, modules = candidates.decide(logits, weight * scores if weight else 0.0)
            passes = len(candidates.features) + images * bool(weight and tokens is not None)
            predictions.append(Prediction(labels, confidences, passes, modules if self.has_modules else None))
        return predictions

    def macs(self, image: Tensor) -> tuple[int, int]:
        backbone = self.backbone
        with backbone.autocast():
            plain = count_macs(lambda: backbone.model(image))
        return plain, count_macs(lambda: self.infer(backbone.embed(image), self.weights, self.modules[-1]))
