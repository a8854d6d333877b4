"""What a task trains on a frozen ViT: LoRA on any linear layer, and prompts, prefixes and bottlenecks."""

from grlora.adapters.learned import Learned
from grlora.adapters.lora import Lora, LoraSettings
from grlora.backbones.block import Insertion

__all__ = ["Insertion", "Learned", "Lora", "LoraSettings"]
