"""Gets a trained network: a built-in backbone, a model of timm or transformers, or the user's own."""

from netcarve.models.pretrained.backbone import load_backbone
from netcarve.models.pretrained.base import Pretrained
from netcarve.models.pretrained.loading import load_model
from netcarve.models.pretrained.sources import DEFAULT_BACKBONES, backbone_source, model_source

__all__ = ["DEFAULT_BACKBONES", "Pretrained", "backbone_source", "load_backbone", "load_model", "model_source"]
