"""The upper bound: all the tasks' images at once."""

from collections.abc import Sequence
from typing import ClassVar

from grlora.backbones import Tensors
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Method
from grlora.methods.small_net.base import MixedTaskMethod
from grlora.methods.vit.sequential_lora import SequentialLora


class Joint(Method):
    """Nothing is learnt or evaluated until the last task has arrived."""

    is_sequential = False
    keeps_images = True
    ignores: ClassVar = {"eval.every"}

    def training_task(self, task: Task, stream: Sequence[Task]) -> Task | None:
        self.stream = stream
        return Task.joined(stream) if task is stream[-1] else None


class JointLora(Joint, SequentialLora):
    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        if record:
            super().absorb(task, record)


class JointSmallNet(Joint, MixedTaskMethod):
    def begin_task(self, task: Task) -> None:
        super().begin_task(self.stream[-1])
        self.net.requires_grad_()  # Batch norm has had no first task to learn in.
        self.mix(self.stream)
