"""Compares with timm and transformers themselves. As a script, this records tests/oracles/timm.json."""

import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from seeded_weights import seeded_pictures, seeded_state
from support import ROOT

from netcarve import InputError
from netcarve.models.backbones import CHECKPOINTS
from netcarve.models.pretrained import load_backbone, load_model
from netcarve.models.pretrained.dinov2 import Dinov2
from netcarve.models.space import Shapes

timm = pytest.importorskip("timm")
SHAPES = Shapes((3, 64, 64), 4)


def seeded(name, **options):
    model = timm.create_model(name, **options).eval()
    model.load_state_dict(seeded_state(model))
    return model


def publish(model, name, monkeypatch):
    Path("weights/timm", name).mkdir(parents=True)
    save_file(model.state_dict(), f"weights/timm/{name}/model.safetensors")
    monkeypatch.setenv("NETCARVE_WEIGHTS", "weights")


@torch.no_grad()
def assert_same(ours, theirs, *sizes):
    for size in sizes:
        expected = theirs(seeded_pictures(*size))
        torch.testing.assert_close(ours(seeded_pictures(*size)), expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=lambda checkpoint: checkpoint.architecture)
def test_a_backbone_is_timms_network(checkpoint, monkeypatch):
    theirs = seeded(checkpoint.architecture)
    publish(theirs, checkpoint.name, monkeypatch)
    ours = load_backbone(checkpoint.repository, 3)
    assert_same(ours.module, theirs, (64, 64), (75, 50))
    assert_same(
        load_model(f"timm:{checkpoint.architecture}", f"weights/{ours.source}", SHAPES).module, theirs, (40, 40)
    )
    config = theirs.pretrained_cfg
    assert (ours.source, ours.licence, ours.size) == (config["hf_hub_id"], config["license"], config["input_size"][1:])
    assert (tuple(ours.mean), tuple(ours.std)) == (config["mean"], config["std"])


def test_a_vit_of_timm_takes_other_sizes(monkeypatch):
    theirs = seeded("test_vit.r160_in1k")
    publish(theirs, "test_vit.r160_in1k", monkeypatch)
    ours = load_model("timm:test_vit", None, Shapes((1, 64, 64), 4))
    assert (ours.is_stock, ours.channels, ours.size, ours.mean) == (True, 3, (160, 160), [0.5] * 3)
    assert_same(ours.module, theirs, (160, 160))
    assert ours.module(seeded_pictures(64, 96)).shape == (1, 1000)


def test_a_users_timm_model_loads_from_weights_or_a_folder():
    theirs = seeded("test_convnext", num_classes=2)
    timm.models._hub.save_for_hf(theirs, "saved", {"label_names": ["cat", "dog"]}, safe_serialization=True)
    from_weights = load_model("timm:test_convnext", "saved/model.safetensors", SHAPES)
    from_folder = load_model("timm:./saved", None, SHAPES)
    assert not from_weights.is_stock and from_folder.classes == ["cat", "dog"]
    assert_same(from_weights.module, theirs, (64, 64))
    assert_same(from_folder.module, theirs, (64, 64))
    with pytest.raises(InputError, match="Did you mean convnext_tiny"):
        load_model("timm:convnxt_tiny", None, SHAPES)


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or it takes the folder tests/kernels for a package that it uses
    return pytest.importorskip("transformers")


def small_vit(transformers, labels):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label=dict(enumerate(labels)), **sizes)
    return transformers.ViTForImageClassification(config).eval()


def test_a_transformers_classifier_loads_in_silence(transformers, capfd):
    theirs = small_vit(transformers, ["cat", "dog"])
    tuned = small_vit(transformers, "abcde")
    theirs.save_pretrained("vit")
    tuned.save_pretrained("tuned")
    torch.save({f"module.{key}": tensor for key, tensor in tuned.state_dict().items()}, "tuned.pt")
    capfd.readouterr()
    ours = load_model("hf:vit", None, SHAPES)
    assert (ours.classes, ours.size, ours.is_stock) == (["cat", "dog"], (32, 32), True)
    assert_same(ours.module, lambda x: theirs(x, interpolate_pos_encoding=True).logits, (32, 32), (48, 16))
    for weights in ("tuned.pt", "tuned/model.safetensors"):
        ours = load_model("hf:vit", weights, SHAPES)
        assert ours.classes is None and not ours.is_stock
        assert_same(ours.module, lambda x: tuned(x).logits, (32, 32))
    assert capfd.readouterr() == ("", "")
    save_file({"other": torch.ones(1)}, "other.safetensors")
    with pytest.raises(InputError, match=r"Missing: classifier\.bias.*Unexpected: other"):
        load_model("hf:vit", "other.safetensors", SHAPES)


@pytest.mark.parametrize("family", ["ViT", "ConvNext", "MobileViT", "EfficientNet"])
def test_the_normalisation_is_the_image_processors(family, transformers):
    theirs = small_vit(transformers, "ab")
    processor = getattr(transformers, f"{family}ImageProcessor")()
    theirs.save_pretrained("vit")
    processor.save_pretrained("vit")
    ours = load_model("hf:vit", None, SHAPES)
    expected = processor(Image.new("RGB", (50, 50), (200, 90, 10)), return_tensors="pt")["pixel_values"]
    colour = (torch.tensor([200, 90, 10]) / 255 - torch.tensor(ours.mean)) / torch.tensor(ours.std)
    assert ours.size == expected.shape[2:]
    logits = ours.module(colour.view(1, 3, 1, 1).expand(1, 3, 32, 32))
    middle = expected[:, :, 96:128, 96:128]  # MobileViT's processor pads the edges
    torch.testing.assert_close(logits, theirs(middle).logits)


@torch.no_grad()
def test_the_teacher_is_transformers_dinov2(transformers):
    config = transformers.Dinov2Config(hidden_size=128, num_attention_heads=2, num_hidden_layers=2, image_size=70)
    theirs = transformers.Dinov2Model(config).eval()
    for parameter in theirs.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    theirs.save_pretrained("dinov2")
    x = seeded_pictures(42, 56)
    tokens = theirs(x).last_hidden_state
    vectors, maps = Dinov2(load_file("dinov2/model.safetensors"))(x)
    torch.testing.assert_close(vectors[:, :128], tokens[:, 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(maps.flatten(2).transpose(1, 2), tokens[:, 1:], atol=1e-4, rtol=0)


@torch.no_grad()
def record():
    figures = {}
    for checkpoint in CHECKPOINTS:
        model = seeded(checkpoint.architecture, num_classes=4)
        outputs = model(seeded_pictures(38, 35))[0].tolist()
        figures[checkpoint.architecture] = {"params": sum(p.numel() for p in model.parameters()), "outputs": outputs}
    (ROOT / "tests" / "oracles" / "timm.json").write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    record()
