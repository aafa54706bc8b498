"""Checkpoint layouts, library selection and stored preprocessing."""

from argparse import Namespace
from fractions import Fraction

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from posthoc_uq import Backbone, SoftmaxClassifier, load, load_checkpoint, save
from posthoc_uq._utils.exceptions import InvalidFileError, ModelError

IMAGES = np.random.RandomState(0).randint(0, 256, (3, 40, 40, 3), np.uint8)


def create_weights(name="test_resnet", **options):
    return timm.create_model(name, **{"num_classes": 3} | options).state_dict()


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def assert_weights_equal(module, expected):
    torch.testing.assert_close(dict(module.state_dict()), dict(expected), rtol=0, atol=0)


@pytest.fixture
def load_content(tmp_path):
    def write_and_load(model, content, **options):
        torch.save(content, tmp_path / "best.pth")
        return load_checkpoint(model, tmp_path / "best.pth", **options)

    return write_and_load


def assert_round_trip(backbone, tmp_path):
    classifier = SoftmaxClassifier(backbone).fit(IMAGES)
    save(classifier, tmp_path / "model.uq")
    actual = load(tmp_path / "model.uq").predict_proba(IMAGES)
    np.testing.assert_allclose(actual, classifier.predict_proba(IMAGES), atol=1e-5)


LAYOUTS = {
    "plain": lambda weights: weights,
    "data_parallel": lambda weights: add_prefix("module._orig_mod.", weights),
    "tutorial": lambda weights: {"model_state_dict": weights, "accuracy": np.float64(0.9)},
    "unknown_key": lambda weights: {"net": weights, "epoch": np.int64(3)},
    "lightning": lambda weights: {
        "state_dict": add_prefix("net.model.", weights) | {"loss.weight": torch.ones(3)}
    },
    "alias": lambda weights: add_prefix("a.", weights) | add_prefix("b.", weights),
    "timm_ema": lambda weights: {"state_dict": create_weights(), "state_dict_ema": weights},
    "torchvision_ema": lambda weights: {
        "model": create_weights(),
        "model_ema": add_prefix("module.", weights) | {"n_averaged": torch.tensor(4)},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_the_saved_weights(load_content, layout):
    weights = create_weights()
    assert_weights_equal(load_content("test_resnet", LAYOUTS[layout](weights)).model, weights)


def test_safetensors_file_is_read_without_changing_the_random_state(tmp_path):
    save_file(weights := create_weights(), tmp_path / "best.safetensors")
    state = torch.get_rng_state()
    backbone = load_checkpoint("test_resnet", tmp_path / "best.safetensors")
    assert torch.equal(torch.get_rng_state(), state)
    assert_weights_equal(backbone.model, weights)


def test_timm_arguments_set_the_preprocessing(load_content, tmp_path):
    arguments = Namespace(img_size=32, mean=[0.2], std=[0.3], crop_pct=None, interpolation="")
    content = {"state_dict": create_weights(in_chans=1), "args": arguments}
    backbone = load_content("test_resnet", content, preprocess={"std": [0.4]})
    default_interpolation = timm.get_pretrained_cfg("test_resnet").interpolation
    actual = [backbone.preprocess[key] for key in ("input_size", "mean", "std", "interpolation")]
    assert actual == [(1, 32, 32), [0.2], [0.4], default_interpolation]
    assert_round_trip(backbone, tmp_path)


def test_position_embedding_determines_the_image_size(load_content, tmp_path):
    backbone = load_content("test_vit", create_weights("test_vit", img_size=48))
    assert backbone.preprocess["input_size"] == (3, 48, 48)
    assert_round_trip(backbone, tmp_path)


def test_torchvision_model_takes_its_shapes_from_the_weights(load_content, tmp_path):
    model = models.shufflenet_v2_x0_5(num_classes=4)
    model.conv1[0] = nn.Conv2d(1, 24, 3, 2, 1, bias=False)
    arguments = Namespace(val_crop_size=32, val_resize_size=36, interpolation="bilinear")
    backbone = load_content("shufflenet_v2_x0_5", {"model": model.state_dict(), "args": arguments})
    assert_weights_equal(backbone.model, model.state_dict())
    assert backbone.preprocess["input_size"] == (1, 32, 32)
    assert int(32 / backbone.preprocess["crop_pct"]) == 36
    assert_round_trip(backbone, tmp_path)


def test_torchvision_module_is_rebuilt(load_content, tmp_path):
    model, config = models.shufflenet_v2_x0_5(num_classes=4), {"input_size": 32, "std": 0.5}
    backbone = load_content(model, model.state_dict(), preprocess=config | {"mean": [0.5] * 3})
    assert_round_trip(backbone, tmp_path)


def test_shared_name_is_resolved_by_module_names_or_by_a_prefix(load_content):
    weights = models.resnet18(num_classes=2).state_dict()
    assert load_content("resnet18", weights).preprocess["interpolation"] == "bilinear"
    assert load_content("timm:resnet18", weights).preprocess["interpolation"] == "bicubic"


def test_shared_name_with_conflicting_normalization_is_rejected(load_content):
    keys = create_weights("inception_v3")
    with pytest.raises(ModelError, match="'torchvision:inception_v3'"):
        load_content("inception_v3", dict.fromkeys(keys, torch.zeros(1)))


def test_module_is_copied_and_backbone_options_are_kept(load_content):
    model, trained = nn.Linear(2, 3), nn.Linear(2, 3).state_dict()
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    backbone = load_content(Backbone(model, head="pretrained"), trained)
    assert (backbone.head, backbone.preprocess, model.training) == ("pretrained", "auto", True)
    assert_weights_equal(backbone.model, trained)
    assert_weights_equal(model, initial)


def test_two_networks_are_rejected(load_content):
    with pytest.raises(ModelError, match=r"several networks.*'student\.', 'teacher\.'"):
        load_content("test_resnet", {"student": create_weights(), "teacher": create_weights()})


def test_mismatch_lists_missing_and_unexpected_keys(load_content):
    weights = create_weights()
    weights["extra.weight"] = weights.pop("bn1.weight")
    with pytest.raises(ModelError, match=r"Missing keys \(1\): bn1.*Unexpected keys \(1\): extra"):
        load_content("test_resnet", weights)


def test_head_outside_the_prefix_is_not_discarded(load_content):
    weights = add_prefix("trunk.", create_weights(num_classes=0))
    assert load_content("test_resnet", weights).model.num_classes == 0
    with pytest.raises(ModelError, match=r"Missing keys \(2\): fc.bias"):
        load_content("test_resnet", weights | {"head.weight": torch.ones(3, 96)})


def test_truncated_file_is_rejected(tmp_path):
    torch.save(create_weights(), path := tmp_path / "best.pth")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InvalidFileError, match="format is invalid"):
        load_checkpoint("test_resnet", path)


def test_pickled_object_is_rejected(load_content):
    with pytest.raises(InvalidFileError, match="pickles a fractions.Fraction"):
        load_content("test_resnet", {"state_dict": create_weights(), "split": Fraction(1, 5)})


@pytest.mark.parametrize("key", ["ema", "best_model"])
def test_second_network_under_unknown_key_raises(key, tmp_path):
    first, second = (torch.nn.Linear(4, 3) for _ in range(2))
    torch.save({"model": first.state_dict(), key: second.state_dict()}, tmp_path / "two.pth")
    with pytest.raises(ValueError, match=f"second network under '{key}'"):
        load_checkpoint(first, tmp_path / "two.pth")
