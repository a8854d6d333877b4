"""Accuracy under each task's stored batch-norm statistics, and under the test batch's own, on CIFAR-100 Split."""

from common import given_settings

from grlora.data.stream import build_stream
from grlora.loop.evaluate import accuracies
from grlora.loop.run import learn
from grlora.methods.base import FittedHead
from grlora.plan import resolve
from grlora.runtime.machine import default_device

SHORT = {"train.epochs": 10, "train.schedule": "constant", "train.lr": 0.05}

if __name__ == "__main__":
    given, device = given_settings(__doc__), default_device()
    for changes in [{"method": name} for name in ("gpm", "trgp", "ewc", "er")]:
        config = resolve("cifar100-split", SHORT | changes | given)
        method, stream = config.parts["method"](config, device), build_stream(config, device)
        for task in stream:
            learn(method, task, stream)
        last = {}
        for kind in ("batch", "stored"):
            method.config = config.replace({"eval.batch_norm": kind})
            last[kind] = sum(accuracies(method, FittedHead(method.config, {}), stream)) / len(stream)
        print(f"{config.method:6} batch {last['batch']:.2f}  stored {last['stored']:.2f}", flush=True)
