"""The continual-learning methods, by name."""

from grlora.backbones.small_nets import SMALL_NETS
from grlora.config import Config
from grlora.errors import unknown
from grlora.methods.base import Method
from grlora.methods.ewc import Ewc
from grlora.methods.frozen import Frozen
from grlora.methods.gpm import Gpm
from grlora.methods.gr_lora import EfficientGrLora, GrLora, LoraDrs, SingleLora
from grlora.methods.inflora import InfLora
from grlora.methods.irgp import Irgp, IrgpExp
from grlora.methods.joint import JointLora, JointSmallNet
from grlora.methods.owm import Owm
from grlora.methods.replay import AveragedGem, ExperienceReplay
from grlora.methods.sequential_lora import SequentialLora
from grlora.methods.single_task import SingleTask
from grlora.methods.slca import Slca
from grlora.methods.trgp import Trgp, TrgpReg

VIT_METHODS: dict[str, type[Method]] = {
    "gr-lora": GrLora,
    "e-gr-lora": EfficientGrLora,
    "lora-drs": LoraDrs,
    "single-lora": SingleLora,
    "inflora": InfLora,
    "slca": Slca,
    "frozen": Frozen,
    "sequential-lora": SequentialLora,
    "joint": JointLora,
}
SMALL_NET_METHODS: dict[str, type[Method]] = {
    "gpm": Gpm,
    "irgp": Irgp,
    "irgp-exp": IrgpExp,
    "trgp": Trgp,
    "trgp-reg": TrgpReg,
    "owm": Owm,
    "ewc": Ewc,
    "er": ExperienceReplay,
    "a-gem": AveragedGem,
    "single-task": SingleTask,
    "joint": JointSmallNet,
}
METHODS = [*(VIT_METHODS | SMALL_NET_METHODS)]


def method_class(config: Config) -> type[Method]:
    """Where both families have the name, the network decides."""
    if config.method not in METHODS:
        raise unknown("method", config.method, METHODS)
    is_small = config.model.name in SMALL_NETS
    return (VIT_METHODS | SMALL_NET_METHODS if is_small else SMALL_NET_METHODS | VIT_METHODS)[config.method]
