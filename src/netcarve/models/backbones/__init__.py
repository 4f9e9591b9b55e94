"""Built-in networks for pretrained weights. Their state dicts have timm's keys, so they load its files."""

from netcarve.models.backbones.catalogue import ARCHITECTURES, CHECKPOINTS, Checkpoint, find_checkpoint

__all__ = ["ARCHITECTURES", "CHECKPOINTS", "Checkpoint", "find_checkpoint"]
