"""GR-LoRA written straight from its equations: dense weights, timm's own forward pass, float64."""

import copy
import math

import torch
import torch.nn.functional as F
from torch.func import functional_call


class Adam:
    def __init__(self):
        self.first, self.second, self.steps = 0, 0, 0

    def update(self, gradient, lr):
        self.steps += 1
        self.first = 0.9 * self.first + 0.1 * gradient
        self.second = 0.999 * self.second + 0.001 * gradient**2
        return -lr * (self.first / (1 - 0.9**self.steps)) / ((self.second / (1 - 0.999**self.steps)).sqrt() + 1e-8)


def logits(features, head):
    return 20 * (features / features.norm(dim=1, keepdim=True)) @ (head / head.norm(dim=1, keepdim=True)).T


class Reference:
    """Weights are (layers, 2, width, width): the keys' and the values'."""

    def __init__(self, model, config):
        self.model, self.config = copy.deepcopy(model).double(), config
        self.width = model.embed_dim
        self.w0 = torch.stack(
            [block.attn.qkv.weight[self.width :].view(2, self.width, -1) for block in self.model.blocks]
        )
        self.w, self.modules, self.head = self.w0, [], torch.zeros(0, self.width).double()

    def features(self, images, weights):
        replaced = {
            f"blocks.{layer}.attn.qkv.weight": torch.cat([block.attn.qkv.weight[: self.width], *weights[layer]])
            for layer, block in enumerate(self.model.blocks)
        }
        return functional_call(self.model, replaced, images.double())

    def projectors(self, images):
        seen = []
        hooks = [
            block.attn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
            for block in self.model.blocks
        ]
        self.features(images, 2 * self.w0 - self.w)
        for hook in hooks:
            hook.remove()
        projectors = []
        for inputs in seen:
            _, values, directions = torch.linalg.svd(inputs.flatten(0, 1), full_matrices=False)
            k = next(
                k
                for k in range(1, self.width + 1)
                if (values[:k] ** 2).sum() >= self.config.projector.epsilon * (values**2).sum()
            )
            projectors.append(directions[:k].T @ directions[:k] / math.sqrt(k))
        return torch.stack(projectors)[:, None]

    def learn(self, images, batches, a, rows, old_modules):
        """Returns each step's loss and gradients."""
        config, identity = self.config, torch.eye(self.width).double()
        scale = (config.lora.alpha or config.lora.rank) / config.lora.rank
        shared = self.projectors(images) if self.modules else identity
        tensors = {"a": a, "b": 0 * a.mT, "a_hat": 0 * a, "b_hat": 0 * a.mT, "head": rows}
        tensors = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
        adams, steps = {name: Adam() for name in tensors}, []
        a, b, a_hat, b_hat, rows = tensors.values()
        for step, (inputs, labels) in enumerate(batches):
            features = self.features(inputs, self.w + scale * (b + b_hat) @ (a + a_hat))
            loss = F.cross_entropy(logits(features, rows), labels - len(self.head))
            if self.modules and config.method != "lora-drs" and config.lms.weight:
                mismatched = self.features(
                    inputs, self.w + scale * b @ a + self.modules[old_modules.integers(len(self.modules))]
                )
                mismatched = mismatched if config.lms.trains == "all" else mismatched.detach()
                loss = loss + config.lms.weight * F.cross_entropy(
                    logits(mismatched, torch.cat([self.head, rows])), labels
                )
            share = len(labels) / config.train.batch_size
            gradients = dict(zip(tensors, torch.autograd.grad(share * loss, list(tensors.values())), strict=True))
            steps.append((loss.item(), gradients))
            cosine = (1 + math.cos(math.pi * step / len(batches))) / 2
            rates = {name: cosine * (config.train.head_lr if name == "head" else config.train.lr) for name in tensors}
            update = {name: adams[name].update(gradients[name], rates[name]) for name in tensors}
            with torch.no_grad():
                rows += update["head"]
                b += shared @ update["b"]
                if config.method != "e-gr-lora":
                    a += update["a"] @ shared
                if config.method != "lora-drs":
                    b_hat += (identity - shared) @ update["b_hat"]
                if config.method == "gr-lora":
                    a_hat += update["a_hat"] @ (identity - shared)
        with torch.no_grad():
            self.modules.append(scale * ((b + b_hat) @ (a + a_hat) - b @ a))
            self.w, self.head = self.w + scale * b @ a, torch.cat([self.head, rows])
        return steps

    def predict(self, images, head):
        probabilities = torch.stack(
            [logits(self.features(images, self.w + g), head.double()).softmax(1) for g in self.modules]
        )
        chosen = torch.special.entr(probabilities).sum(2).argmin(0)
        return probabilities[chosen, range(len(images))].max(dim=1), chosen
