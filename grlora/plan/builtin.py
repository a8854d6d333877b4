"""The built-in parts. Each name stands for a `module:Class`, and is loaded as a user's would be."""

from grlora.heads import Head, Router
from grlora.methods import Method
from grlora.parts import Part
from grlora.projectors import Projector

VIT_METHODS = {
    "gr-lora": "grlora.methods.vit.gr_lora:GrLora",
    "e-gr-lora": "grlora.methods.vit.gr_lora:EfficientGrLora",
    "lora-drs": "grlora.methods.vit.lora_drs:LoraDrs",
    "single-lora": "grlora.methods.vit.gr_lora:SingleLora",
    "inflora": "grlora.methods.vit.inflora:InfLora",
    "slca": "grlora.methods.vit.slca:Slca",
    "frozen": "grlora.methods.vit.frozen:Frozen",
    "sequential-lora": "grlora.methods.vit.sequential_lora:SequentialLora",
    "joint": "grlora.methods.joint:JointLora",
}
SMALL_NET_METHODS = {
    "gpm": "grlora.methods.small_net.gpm:Gpm",
    "irgp": "grlora.methods.small_net.irgp:Irgp",
    "irgp-exp": "grlora.methods.small_net.irgp:IrgpExp",
    "trgp": "grlora.methods.small_net.trgp:Trgp",
    "trgp-reg": "grlora.methods.small_net.trgp:TrgpReg",
    "owm": "grlora.methods.small_net.owm:Owm",
    "ewc": "grlora.methods.small_net.ewc:Ewc",
    "er": "grlora.methods.small_net.replay:ExperienceReplay",
    "a-gem": "grlora.methods.small_net.replay:AveragedGem",
    "single-task": "grlora.methods.small_net.single_task:SingleTask",
    "joint": "grlora.methods.joint:JointSmallNet",
}
PROJECTORS = {
    "drs": "grlora.projectors.drs:Drs",
    "gpm": "grlora.projectors.gpm:Gpm",
    "irgp": "grlora.projectors.gpm:Irgp",
}
HEADS = {
    "cosine": "grlora.heads.alignment:AlignedCosine",
    "prototypes": "grlora.heads.gaussian:Prototypes",
    "discriminant": "grlora.heads.gaussian:LinearDiscriminant",
    "fecam": "grlora.heads.gaussian:Fecam",
    "ridge": "grlora.heads.ridge:Ridge",
}
ROUTERS = {"exhaustive": "grlora.heads.routing:Exhaustive", "shortlist": "grlora.heads.routing:Shortlist"}

# For each key that names a part: what the part is called, the class that it extends, and the built-in names.
SLOTS: dict[str, tuple[str, type[Part], dict[str, str]]] = {
    "method": ("method", Method, VIT_METHODS | SMALL_NET_METHODS | VIT_METHODS),
    "projector.kind": ("projector", Projector, PROJECTORS),
    "head.kind": ("head", Head, HEADS),
    "routing.kind": ("router", Router, ROUTERS),
}
