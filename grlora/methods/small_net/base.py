"""What the task- and domain-incremental methods on small nets have in common."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.backbones import Tensors
from grlora.backbones.macs import count_macs
from grlora.backbones.small_nets import BATCH_NORM_NETS, SMALL_NETS, Layer, build_body, layers_of, norms_of
from grlora.config import Config, When
from grlora.data.stream import Task, TaskInfo
from grlora.errors import InputError
from grlora.methods.base import BUFFER, FittedHead, Learned, Method, Outcome, Prediction

MOST_PARAMETERS = 2 * 10**8
STATISTICS_IMAGES = 1024


class SmallNetMethod(Method):
    """One net trained from scratch. A permuted stream shares its head; any other has a head for each task."""

    family = "small-net"
    needs_task = True
    defaults: ClassVar = {"train.optimizer": "sgd", "train.schedule": "constant"}
    ignores: ClassVar = {"model.weights", "train.head_lr", "train.precision", "train.compile"}
    only_when: ClassVar = {
        "eval.batch_norm": When(
            "model.name=alexnet or resnet18", lambda values: values["model.name"] in BATCH_NORM_NETS
        )
    }
    replaced: ClassVar[tuple[str, ...]] = ("net.body.",)

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.shares_head = config.data.stream == "permuted"
        self.net = nn.ModuleDict({"body": self.new_body(config.seed)})
        self.statistics: dict[int, list[Tensor]] = {}  # For each task, what each batch norm saw of its images.
        self.heads: list[nn.Module] = []  # Those that train beside the task's own.

    def new_body(self, seed: int) -> nn.Module:
        model = self.config.model
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            body, self.features = build_body(model.name, model.channels, model.image_size)
        return body.to(self.device)

    def body(self, task: TaskInfo) -> nn.Module:
        return self.net["body"]

    @classmethod
    def conditions(cls, config: Config, workers: int, is_on_gpu: bool) -> dict[str, Any]:
        # Batch norm sees only its worker's part of a batch, and each worker draws its own dropout.
        return {"--workers": workers} if config.model.name in BATCH_NORM_NETS else {}

    @classmethod
    def check(cls, config: Config) -> str:
        if config.model.name not in SMALL_NETS:
            raise InputError(
                f"method={config.method} trains a small net, not model.name={config.model.name}. "
                f"Choose one of {', '.join(SMALL_NETS)}, or a preset such as pmnist."
            )
        if config.data.stream == "domains":
            raise InputError("A small net has a head for each folder, so give it data.stream=datasets, not domains.")
        cls.layer_count(config)
        return "random"

    @staticmethod
    def layer_count(config: Config) -> int:
        with torch.device("meta"):
            body, _ = build_body(config.model.name, config.model.channels, config.model.image_size)
        if (count := sum(tensor.numel() for tensor in body.parameters())) > MOST_PARAMETERS:
            raise InputError(
                f"At model.image_size={config.model.image_size}, {config.model.name} has {count:,} parameters, "
                f"and the limit for a small net is {MOST_PARAMETERS:,}. Lower it, or use a ViT."
            )
        return len(layers_of(body)) + (config.data.stream == "permuted")

    def head(self, task: TaskInfo) -> nn.Module:
        """Made on first use, from a seed of its own, so that a task can be tested before it is learnt."""
        owner = TaskInfo(0, 0, task.class_names) if self.shares_head else task
        if (name := f"head{owner.index}") not in self.net:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(owner.torch_seed(self.config.seed, "head"))
                self.net[name] = Layer(self.features, len(task.class_names)).to(self.device)
        return self.net[name]

    def shared_layers(self, task: TaskInfo) -> list[Layer]:
        return layers_of(self.net["body"]) + (layers_of(self.head(task)) if self.shares_head else [])

    def begin_task(self, task: Task) -> None:
        self.task = task
        self.active = nn.Sequential(*self.body(task).children(), self.head(task)).train()
        if self.tasks:
            for norm in norms_of(self.net["body"]):
                norm.requires_grad_(False)

    def trained(self) -> dict[str, Tensor]:
        """The parts that this task may change, by name. Sorted, because workers make them in different orders."""
        used = {tensor for part in (self.active, *self.heads) for tensor in part.parameters()}
        return {name: tensor for name, tensor in sorted(self.net.named_parameters()) if tensor in used}

    def learned(self) -> dict[str, Learned]:
        lr = self.config.train.lr
        return {name: Learned(tensor, lr) for name, tensor in self.trained().items() if tensor.requires_grad}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.plain_loss(inputs, labels)

    def plain_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        for module in self.active:  # Calling the modules themselves would add a twentieth to an MLP's step.
            inputs = module.forward(inputs)
        return F.cross_entropy(inputs, labels - self.task.first if self.task.first else labels)

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy alone, without dropout."""
        self.active.eval()
        loss = self.plain_loss(inputs, labels)
        self.active.train()
        return loss

    def end_task(self, task: Task) -> Outcome:
        record = {f"net.{name}": tensor.detach().clone() for name, tensor in self.trained().items()}
        return Outcome(record | self.norm_record(task), {})

    def norm_record(self, task: Task) -> Tensors:
        """The record's entries for the statistics with which batch norm will see this task's images."""
        if not norms_of(self.body(task)):
            return {}
        inputs, _ = task.train.sample(STATISTICS_IMAGES, task.random(self.config.seed, "statistics"))
        return self.norm_entries(inputs, task, [task])

    @torch.no_grad()
    def norm_entries(self, inputs: Tensor, task: TaskInfo, served: Sequence[TaskInfo]) -> Tensors:
        """Each batch norm's mean and variance over `inputs` under `task`'s weights, for the `served` tasks."""
        found: dict[nn.Module, Tensor] = {}

        def measure(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            variance, mean = torch.var_mean(arguments[0].transpose(0, 1).flatten(1), dim=1, correction=0)
            found[norm] = torch.stack([mean, variance])

        norms = norms_of(self.body(task))
        with ExitStack() as hooks:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(measure))
            self.logits(inputs, task)
        return {f"norm.{each.index}.{place}": found[norm] for each in served for place, norm in enumerate(norms)}

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        self.head(task)
        self.tasks.append(task)
        state = {name.removeprefix("net."): tensor for name, tensor in record.items() if name.startswith("net.")}
        self.net.load_state_dict(self.net.state_dict() | state)
        places = range(len(norms_of(self.body(task))))
        for each in self.tasks:
            if f"norm.{each.index}.0" in record:
                self.statistics[each.index] = [record[f"norm.{each.index}.{place}"] for place in places]

    @contextmanager
    def watching(self, layers: Sequence[Layer]) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
        """Each layer's latest input and output, without dropout."""
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.active.eval()
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda at, args, out: seen.update({at: (args[0], out)}))
                )
            yield seen
        self.active.train()

    def logits(self, inputs: Tensor, task: TaskInfo) -> Tensor:
        self.net.eval()
        return self.head(task)(self.body(task)(inputs))

    @torch.no_grad()
    def predict(self, inputs: Tensor, heads: Sequence[FittedHead], task: TaskInfo | None) -> list[Prediction]:
        assert task is not None
        norms = [] if self.needs_company(task) else norms_of(self.body(task))
        for place, norm in enumerate(norms):
            norm.fixed = self.statistics[task.index][place]
        try:
            confidences, labels = self.logits(inputs, task).softmax(dim=1).max(dim=1)
        finally:
            for norm in norms:
                norm.fixed = None
        return [Prediction(labels + task.first, confidences, len(inputs))] * len(heads)

    def needs_company(self, task: TaskInfo | None) -> bool:
        # A task has no statistics before it is learnt, nor in a model of format 1.
        has_statistics = task is not None and task.index in self.statistics
        return self.config.model.name in BATCH_NORM_NETS and (
            self.config.eval.batch_norm == "batch" or not has_statistics
        )

    def macs(self, image: Tensor) -> tuple[int, int]:
        count = count_macs(lambda: SmallNetMethod.logits(self, image, self.tasks[-1]))
        return count, count


class MixedTaskMethod(SmallNetMethod):
    """Trains on batches that mix tasks. Each image meets its own task's head, so every head is trained."""

    keeps_images = True
    replaced = ("net.", "norm.", BUFFER)

    def mix(self, tasks: Sequence[TaskInfo]) -> None:
        owners = tasks[:1] if self.shares_head else tasks
        self.heads = [self.head(task) for task in owners]
        task_of_class = torch.tensor([task.index for task in owners for _ in task.class_names], device=self.device)
        self._is_foreign = task_of_class[:, None] != task_of_class

    def losses(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """One for each image."""
        features = self.net["body"](inputs)
        if len(self.heads) == 1:
            return F.cross_entropy(self.heads[0](features), labels, reduction="none")
        logits = torch.cat([head(features) for head in self.heads], dim=1)
        return F.cross_entropy(logits.masked_fill(self._is_foreign[labels], -torch.inf), labels, reduction="none")

    def plain_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.losses(inputs, labels).mean()

    def training_mixture(self, task: Task) -> Tensor:
        """A sample of images in the proportions of the training batches."""
        return task.train.sample(STATISTICS_IMAGES, task.random(self.config.seed, "statistics"))[0]

    def norm_record(self, task: Task) -> Tensors:
        """Every head has just been trained on the mixture, so all the tasks take its statistics."""
        if not norms_of(self.net["body"]):
            return {}
        return self.norm_entries(self.training_mixture(task), self.task, [*self.tasks, self.task])
