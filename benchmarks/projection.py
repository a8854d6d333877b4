"""A GPM and an IRGP step on PMNIST's last task, against multiplying each gradient by a dense projector."""

import torch
import torch.nn.functional as F
from common import fastest, given_settings, our_epoch

from grlora.data.stream import Task, build_stream
from grlora.loop.run import learn
from grlora.methods import Method
from grlora.plan import resolve

CPU = torch.device("cpu")


def at_last_task(settings: dict) -> tuple[Method, Task]:
    config = resolve("pmnist", settings)
    method, stream = config.parts["method"](config, CPU), build_stream(config, CPU)
    for task in stream[:-1]:
        learn(method, task, stream)
    method.begin_task(stream[-1])
    method.between_epochs(stream[-1], 0)
    return method, stream[-1]


def main() -> None:
    torch.set_num_threads(1)
    settings = {"data.train_per_class": 500, "data.test_per_class": 10, "train.epochs": 1} | given_settings(__doc__)
    (gpm, task), irgp = (at_last_task(settings | {"method": name}) for name in ("gpm", "irgp"))
    weights = [layer.weight.detach().clone().requires_grad_() for layer in gpm.layers]
    projectors, optimizer = [basis @ basis.T for basis in gpm.frozen], torch.optim.SGD(weights, 0.01)

    def dense() -> None:
        for inputs, labels in task.train.batches(task.train.split(gpm.config.train.batch_size)):
            optimizer.zero_grad()
            hidden = F.relu(F.linear(F.relu(F.linear(inputs.flatten(1), weights[0])), weights[1]))
            F.cross_entropy(F.linear(hidden, weights[2]), labels).backward()
            for weight, projector in zip(weights, projectors, strict=True):
                weight.grad -= weight.grad @ projector
            optimizer.step()

    best = fastest({"dense": dense, "gpm": our_epoch(gpm, task), "irgp": our_epoch(*irgp)}, 5, CPU)
    for name, (seconds, memory) in best.items():
        step = 1000 * seconds * gpm.config.train.batch_size / len(task.train)
        print(f"{name:6} {step:.2f} ms a step  {best['dense'][0] / seconds:.2f}x  peak {memory:,.0f} MB")


if __name__ == "__main__":
    main()
