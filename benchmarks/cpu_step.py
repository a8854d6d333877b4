"""GR-LoRA's step on one CPU core, against an earlier release, PEFT and its products alone: ViT-B/16, batch 8."""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from common import fastest, plain_epoch
from releases import parser, train_on_one_core

from grlora.runtime.precision import has_bf16

CPU, BATCH, STEPS = torch.device("cpu"), 8, 6
SETTINGS = {"model.name": "vit_base_patch16_224", "model.weights": "random", "model.image_size": 224}
SETTINGS |= {"data.classes": 4, "data.tasks": 2, "data.train_per_class": BATCH // 2, "data.test_per_class": 1}
SETTINGS |= {"train.epochs": STEPS, "train.batch_size": BATCH, "lms.weight": 0}
# A pass is 17.56 G multiply-accumulates an image, and the gradient of the inputs is as many again.
STEP_FLOP = 2 * 2 * 17.56e9 * BATCH


class PeftLora(torch.nn.Module):
    def __init__(self, is_autocast: bool) -> None:
        super().__init__()
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10))
        lora = peft.LoraConfig(r=10, target_modules=r".*\.(key|value|k_proj|v_proj)", modules_to_save=["classifier"])
        self.model, self.is_autocast = peft.get_peft_model(model, lora), is_autocast

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, self.is_autocast):
            return self.model(pixel_values=images).logits.float()


def our_step(baseline: Path | None, precision: str) -> tuple[float, float]:
    """Seconds and peak MB in the second task, which has a projector, as `grlora train` records them."""
    with tempfile.TemporaryDirectory() as folder:
        train_on_one_core(baseline, "quick", SETTINGS | {"train.precision": precision}, Path(folder))
        facts = json.loads(Path(folder, "run/checkpoints/task-002.json").read_text())
    return facts["seconds"]["train"] / STEPS, facts["peak_memory_bytes"] / 1e6


def product_rate(dtype: torch.dtype) -> float:
    """FLOP/s in the MLP's product, through the faster of torch's own choice and oneDNN with a packed weight."""
    left, right = torch.randn(BATCH * 197, 768, dtype=dtype), torch.randn(3072, 768, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(right, len(left))
    libraries = {
        "torch": lambda: left @ right.T,
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], ""),
    }
    return 2 * left.numel() * len(right) / min(fastest(libraries, 10, CPU).values())[0]


def main(baseline: Path) -> None:
    torch.set_num_threads(1)
    batch = [(torch.randn(BATCH, 3, 224, 224), torch.arange(BATCH))]
    before, memory = our_step(baseline, "auto")
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, torch {torch.__version__}, PEFT {peft.__version__}")
    print(f"{'baseline':14} {before:.2f} s  peak {memory:,.0f} MB", flush=True)
    for name, dtype in ({"bf16": torch.bfloat16} if has_bf16(CPU) else {}).items() | {("fp32", torch.float32)}:
        plain = plain_epoch(PeftLora(name == "bf16"), lambda: iter(batch))
        theirs, (ours, memory) = fastest({"": plain}, 3, CPU)[""][0], our_step(None, name)
        rate = product_rate(dtype)
        print(
            f"{'grlora ' + name:14} {ours:.2f} s  peak {memory:,.0f} MB  {before / ours:.2f}x the baseline  "
            f"{theirs / ours:.2f}x PEFT ({theirs:.2f} s)  products alone {STEP_FLOP / rate:.2f} s "
            f"at {rate / 1e9:.0f} GFLOP/s",
            flush=True,
        )


if __name__ == "__main__":
    main(parser(__doc__).parse_args().baseline)
