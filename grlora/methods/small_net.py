"""What the task- and domain-incremental methods on small nets have in common."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.config import Config
from grlora.data.stream import Task, TaskInfo
from grlora.errors import InputError
from grlora.methods.base import BUFFER, Head, Learned, Method, Outcome, Prediction
from grlora.models import Tensors
from grlora.models.macs import count_macs
from grlora.models.small_nets import SMALL_NETS, BatchStatistics, Layer, build_body, layers_of


class SmallNetMethod(Method):
    """One net trained from scratch. A permuted stream shares its head; any other has a head for each task."""

    family = "small-net"
    needs_task = True
    defaults: ClassVar = {"train.optimizer": "sgd", "train.schedule": "constant"}
    replaced: ClassVar[tuple[str, ...]] = ("net.body.",)

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.shares_head = config.data.stream == "permuted"
        self.net = nn.ModuleDict({"body": self.new_body(config.seed)})
        self.tasks: list[TaskInfo] = []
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
    def reads(cls, config: Config) -> set[str]:
        return super().reads(config) - {"model.weights", "train.head_lr", "train.precision", "train.compile"}

    @classmethod
    def check(cls, config: Config) -> str:
        if config.model.name not in SMALL_NETS:
            raise InputError(
                f"method={config.method} trains a small net, not model.name={config.model.name}. "
                f"Choose one of {', '.join(SMALL_NETS)}, or a preset such as pmnist."
            )
        cls.layer_count(config)
        return "random"

    @staticmethod
    def layer_count(config: Config) -> int:
        with torch.device("meta"):
            body, _ = build_body(config.model.name, config.model.channels, config.model.image_size)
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
            for module in self.net["body"].modules():
                if isinstance(module, BatchStatistics):
                    module.requires_grad_(False)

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
        return Outcome({f"net.{name}": tensor.detach().clone() for name, tensor in self.trained().items()}, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        self.head(task)
        self.tasks.append(task)
        state = {name.removeprefix("net."): tensor for name, tensor in record.items() if name.startswith("net.")}
        self.net.load_state_dict(self.net.state_dict() | state)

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
    def predict(self, inputs: Tensor, heads: Sequence[Head], task: TaskInfo | None) -> list[Prediction]:
        assert task is not None
        confidences, labels = self.logits(inputs, task).softmax(dim=1).max(dim=1)
        return [Prediction(labels + task.first, confidences, len(inputs))] * len(heads)

    def macs(self, image: Tensor) -> tuple[int, int]:
        count = count_macs(lambda: SmallNetMethod.logits(self, image, self.tasks[-1]))
        return count, count


class MixedTaskMethod(SmallNetMethod):
    """Trains on batches that mix tasks. Each image meets its own task's head, so every head is trained."""

    keeps_images = True
    replaced = ("net.", BUFFER)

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
