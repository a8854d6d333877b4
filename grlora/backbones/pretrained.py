"""Find, check and load a timm ViT."""

import hashlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from grlora.backbones.block import site_modules
from grlora.config.core import Model
from grlora.errors import InputError, unknown
from grlora.store.cache import local_path


def _is_plain(block: Any) -> bool:
    """Whether `run_block` computes what the block itself does."""
    attention = getattr(block, "attn", None)
    kinds = type(block).__name__, type(attention).__name__
    if kinds not in (("Block", "Attention"), ("EvaBlock", "EvaAttention")) or getattr(attention, "gate", None):
        return False
    layers = site_modules(block, "qkv")
    return bool(sum(layer.out_features for layer in layers) == 3 * layers[0].in_features)


def require_plain_mlp(model: Any, name: str) -> None:
    if (kind := type(model.blocks[0].mlp).__name__) != "Mlp":
        raise InputError(f"{name} has a gated MLP ({kind}), so lora.targets cannot hold fc1 or fc2.")


@cache
def weightless_model(name: str, image_size: int) -> Any:
    """The model without weights, if it is one that we can adapt."""
    import timm

    if ":" in name or not timm.is_model(name):
        raise unknown("backbone in model.name:", name, timm.list_models("vit_[tsb]*_patch16_224", pretrained=True))
    refusal = f"model.name={name} cannot be adapted: it must be a plain timm ViT or EVA, such as vit_base_patch16_224"
    try:
        with torch.device("meta"):
            model = timm.create_model(name, img_size=image_size, num_classes=0)
    except TypeError:
        raise InputError(f"{refusal}.") from None
    except RuntimeError as error:
        raise InputError(f"model.name={name}: {error}") from None
    if type(model).__name__ not in ("VisionTransformer", "VisionTransformerDistilled", "Eva"):
        raise InputError(f"{refusal}, not a {type(model).__name__}.")
    if getattr(model, "rope_mixed", False) or not all(map(_is_plain, cast(Any, model.blocks))):
        raise InputError(f"{refusal}, and its blocks are of another kind.")
    patch = getattr(model.patch_embed, "patch_size", (1,))[0]
    if image_size % patch:
        raise InputError(f"model.image_size={image_size} must be a multiple of {name}'s patch size, {patch}.")
    return model


@cache
def preprocessing(name: str) -> dict[str, Any]:
    """The settings that normalise pixels as the backbone's own training did."""
    import timm

    # An unknown name or tag is refused, with advice, when the run is checked.
    if ":" in name or not timm.is_model(name) or not (known := timm.get_pretrained_cfg(name)):
        return {}
    values = {"model.mean": known.mean, "model.std": known.std}
    return {key: float(each[0]) if len(set(each)) == 1 else list(each) for key, each in values.items()}


def weights_file(settings: Model) -> Path | None:
    """The safetensors file, downloaded if need be; None for random weights."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if settings.weights == "random":
        return None
    if settings.weights != "pretrained":
        if not (file := local_path(settings.weights)).is_file():
            raise InputError(f"model.weights={settings.weights} is not a file. Give a safetensors file.")
        return file
    repository = weightless_model(settings.name, settings.image_size).pretrained_cfg.get("hf_hub_id")
    if not repository:
        raise InputError(f"timm has no pre-trained weights for {settings.name}. Set model.weights.")
    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"Could not download the weights of {settings.name} ({type(error).__name__}). Check the network, "
            f"or fetch https://huggingface.co/{repository}/resolve/main/model.safetensors and set model.weights=FILE."
        ) from None


@cache
def _file_digest(file: Path, modified: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def weights_digest(settings: Model) -> str:
    file = weights_file(settings)
    return "random" if file is None else _file_digest(file, file.stat().st_mtime_ns)


@lru_cache(1)
def _load(name: str, image_size: int, file: Path | None, digest: str) -> Any:
    import timm

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if file is None:
            return timm.create_model(name, img_size=image_size, num_classes=0)
        try:
            source = {"state_dict": load_file(file), "custom_load": False}
            return timm.create_model(
                name, pretrained=True, pretrained_cfg_overlay=source, img_size=image_size, num_classes=0
            )
        except (SafetensorError, RuntimeError, KeyError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"{file} does not hold safetensors weights for {name}: {reason}") from None


def load_vit(settings: Model) -> Any:
    """The frozen model on the CPU. It is shared by the runs in a process, so nothing may change it."""
    weightless_model(settings.name, settings.image_size)
    model = _load(settings.name, settings.image_size, weights_file(settings), weights_digest(settings))
    return model.eval().requires_grad_(False)
