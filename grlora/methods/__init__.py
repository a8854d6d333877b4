"""Continual-learning methods. A method of your own extends `Method`, or one of the classes that are built on it."""

from grlora.methods.base import Learned, Method, Outcome
from grlora.methods.small_net.base import SmallNetMethod
from grlora.methods.vit.base import VitMethod
from grlora.methods.vit.gr_lora import GrLora
from grlora.methods.vit.lora import LoraMethod
from grlora.methods.vit.lora_drs import LoraDrs

__all__ = ["GrLora", "Learned", "LoraDrs", "LoraMethod", "Method", "Outcome", "SmallNetMethod", "VitMethod"]
