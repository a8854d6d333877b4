"""GR-LoRA's step on one CPU core, against the matrix-multiply limit and Hugging Face PEFT: ViT-B/16, batch 8."""

import math

import peft
import torch
import transformers
from common import at_second_task, fastest, given_settings, our_epoch, plain_epoch
from torch.utils.flop_counter import FlopCounterMode

from grlora.plan import resolve

CPU, BATCH = torch.device("cpu"), 8
aten = torch.ops.aten
# Attention has two products forward and four backward; a fused kernel's recomputation is not counted.
FORMULAS = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * math.prod(q) * k[2],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, *__, **___: 8 * math.prod(q) * k[2],
}


class PeftLora(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10))
        lora = peft.LoraConfig(r=10, target_modules=r".*\.(key|value|k_proj|v_proj)", modules_to_save=["classifier"])
        self.model = peft.get_peft_model(model, lora)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images).logits


def main() -> None:
    torch.set_num_threads(1)
    settings = {"model.name": "vit_base_patch16_224", "model.weights": "random", "model.image_size": 224}
    settings |= {"data.train_per_class": BATCH // 2, "train.epochs": 1, "lms.weight": 0} | given_settings(__doc__)
    ours = our_epoch(*at_second_task(resolve("quick", settings), CPU))
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        ours()
    batch = [(torch.randn(BATCH, 3, 224, 224), torch.arange(BATCH))]
    left, right = torch.randn(BATCH * 197, 768), torch.randn(3072, 768)
    product = torch.empty(len(left), len(right))
    contestants = {
        "limit": lambda: [torch.mm(left, right.T, out=product) for _ in range(10)],
        "grlora": ours,
        f"PEFT {peft.__version__}": plain_epoch(PeftLora(), lambda: iter(batch)),
    }
    best = fastest(contestants, 3, CPU)
    rate = 10 * 2 * left.numel() * len(right) / best.pop("limit")[0]
    limit = counter.get_total_flops() / rate
    print(f"limit {limit:.2f} s, at {rate / 1e9:.0f} GFLOP/s")
    for name, (seconds, memory) in best.items():
        ratio = seconds / best["grlora"][0]
        print(f"{name:12} {seconds:.2f} s  {limit / seconds:.0%} of the limit  {ratio:.2f}x  peak {memory:,.0f} MB")


if __name__ == "__main__":
    main()
