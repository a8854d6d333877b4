"""What the task- and domain-incremental methods on small nets have in common."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.config import Config
from grlora.data.stream import Task, TaskInfo
from grlora.errors import InputError
from grlora.methods.base import Head, Learned, Method, Outcome, Prediction
from grlora.models import Tensors
from grlora.models.macs import count_macs
from grlora.models.small_nets import SMALL_NETS, Layer, build_body, layers_of


class SmallNetMethod(Method):
    """One net trained from scratch. A permuted stream shares its head; any other has a head for each task."""

    family = "small-net"
    needs_task = True
    defaults: ClassVar = {"train.optimizer": "sgd", "train.schedule": "constant"}

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.shares_head = config.data.stream == "permuted"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            body, self.features = build_body(config.model.name, config.model.channels, config.model.image_size)
        self.net = nn.ModuleDict({"body": body.to(device)})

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
        self.active = nn.Sequential(*self.net["body"].children(), self.head(task)).train()

    def learned(self) -> dict[str, Learned]:
        return {
            name: Learned(tensor, self.config.train.lr)
            for name, tensor in self.active.named_parameters()
            if tensor.requires_grad
        }

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.active(inputs), labels - self.task.first if self.task.first else labels)

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy alone, without dropout."""
        self.active.eval()
        loss = SmallNetMethod.loss(self, inputs, labels)
        self.active.train()
        return loss

    def end_task(self, task: Task) -> Outcome:
        own = ("body.", "head0." if self.shares_head else f"head{task.index}.")
        state = self.net.state_dict()
        return Outcome({f"net.{name}": tensor.clone() for name, tensor in state.items() if name.startswith(own)}, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        self.head(task)
        self.last_task = task
        state = {name.removeprefix("net."): tensor for name, tensor in record.items() if name.startswith("net.")}
        self.net.load_state_dict(self.net.state_dict() | state)

    def logits(self, inputs: Tensor, task: TaskInfo) -> Tensor:
        self.net.eval()
        return self.head(task)(self.net["body"](inputs))

    @torch.no_grad()
    def predict(self, inputs: Tensor, heads: Sequence[Head], task: TaskInfo | None) -> list[Prediction]:
        assert task is not None
        confidences, labels = self.logits(inputs, task).softmax(dim=1).max(dim=1)
        return [Prediction(labels + task.first, confidences, len(inputs))] * len(heads)

    def macs(self, image: Tensor) -> tuple[int, int]:
        count = count_macs(lambda: SmallNetMethod.logits(self, image, self.last_task))
        return count, count
