"""The continual-learning methods, by name."""

from grlora.errors import unknown
from grlora.methods.base import Method
from grlora.methods.gpm import Gpm
from grlora.methods.gr_lora import EfficientGrLora, GrLora, LoraDrs, SingleLora
from grlora.methods.irgp import Irgp, IrgpExp
from grlora.methods.trgp import Trgp, TrgpReg

METHODS: dict[str, type[Method]] = {
    "gr-lora": GrLora,
    "e-gr-lora": EfficientGrLora,
    "lora-drs": LoraDrs,
    "single-lora": SingleLora,
    "gpm": Gpm,
    "irgp": Irgp,
    "irgp-exp": IrgpExp,
    "trgp": Trgp,
    "trgp-reg": TrgpReg,
}


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
