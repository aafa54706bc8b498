"""Head selection, and the mapping from labels to output columns."""

import ast
import re

import numpy as np
import pytest
import timm
import torch
from timm.data import ImageNetInfo
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import posthoc_uq as uq
from tests.support import (
    CLASSIFIERS,
    PIXELS,
    PREPROCESS,
    X_TEST,
    Y_TEST,
    DigitNet,
    X,
    Y,
    assert_close,
    create_estimator,
    create_network,
    fit_without_warnings,
    get_fitted_estimator,
    write_image_directory,
)

parametrize_classifiers = pytest.mark.parametrize("name", CLASSIFIERS)
WORDS = np.array("zero one two three four five six seven eight nine".split())
WORDNET = np.array(ImageNetInfo().label_names())


def create_imagenet_network(seed):
    """Return a digit network with 1000 outputs, in which digit d is class 100 d + 3."""
    model = create_network(seed)
    layer = nn.Linear(24, 1000)
    layer.weight.data.zero_()[3::100] = model.fc2.weight.data
    layer.bias.data.fill_(-30)[3::100] = model.fc2.bias.data
    model.fc2 = layer
    return model


@parametrize_classifiers
def test_absent_class_keeps_its_column_and_recall(name):
    classifier = fit_without_warnings(create_estimator(name), X[Y != 7], Y[Y != 7])
    assert classifier.head_origin_ == "pretrained"
    assert classifier.classes_.tolist() == list(range(10))
    sevens = np.concatenate([X[Y == 7], X_TEST[Y_TEST == 7]])
    assert (
        np.mean(classifier.predict(sevens) == 7)
        >= np.mean(get_fitted_estimator(name).predict(sevens) == 7) - 0.025
    )


@parametrize_classifiers
@pytest.mark.parametrize("labels", [np.array(list("abcdefghij")), np.arange(1, 11)])
def test_labels_map_to_outputs_in_sorted_order(name, labels):
    classifier = create_estimator(name).fit(X, labels[Y])
    assert classifier.head_origin_ == "pretrained"
    assert (classifier.predict(X_TEST) == labels[get_fitted_estimator(name).predict(X_TEST)]).all()


@parametrize_classifiers
@pytest.mark.parametrize(
    "labels", [WORDS, np.array([0, 1, 2, 8, 4, 5, 6, 7, 3, 9]), np.arange(3, 13).astype(str)]
)
def test_wrong_class_order_raises_with_the_correct_classes(name, labels):
    with pytest.raises(ValueError, match="classes=") as error:
        create_estimator(name).fit(X, labels[Y])
    classes = ast.literal_eval(re.search(r"classes=(\[.*?\])", str(error.value))[1])
    assert classes == labels.tolist()
    classifier = create_estimator(name, classes=classes).fit(X, labels[Y])
    assert classifier.classes_.tolist() == sorted(classes)
    assert classifier.score(X_TEST, labels[Y_TEST]) > 0.88


def test_columns_follow_sorted_classes():
    order = np.argsort(WORDS)
    classifier = uq.SoftmaxClassifier(uq.Backbone(create_network(), classes=WORDS)).fit(X, Y)
    assert_close(
        classifier.predict_proba(X), get_fitted_estimator("softmax").predict_proba(X)[:, order]
    )
    assert (
        classifier.score(X, Y)
        == classifier.score(X, WORDS[Y])
        == get_fitted_estimator("softmax").score(X, Y)
    )
    logits = uq.SoftmaxClassifier(uq.Backbone("logits", classes=["b", "c", "a"])).fit(np.eye(3))
    assert logits.predict(np.eye(3)).tolist() == ["b", "c", "a"]


def test_confusion_under_shift_is_not_reported_as_a_swap():
    x = np.eye(3, dtype="f")[np.repeat([0, 1, 2, 1, 2], [3000, 450, 450, 550, 550])]
    y = np.repeat([0, 1, 2, 2, 1], [3000, 450, 450, 550, 550])
    identity = nn.Linear(3, 3, bias=False).requires_grad_(False)
    identity.weight.copy_(torch.eye(3))
    assert uq.SoftmaxClassifier(identity).fit(x, y).head_origin_ == "pretrained"


@parametrize_classifiers
def test_wordnet_directories_keep_an_imagenet_head(name, tmp_path):
    is_selected = Y[:200] < 4
    write_image_directory(
        tmp_path, PIXELS[:200][is_selected], WORDNET[100 * Y[:200][is_selected] + 3]
    )
    dataset = ImageFolder(tmp_path)
    subset = DataLoader(
        Subset(dataset, range(0, len(dataset), 2)), collate_fn=lambda items: tuple(zip(*items))
    )
    for data in ((tmp_path,), (dataset,), (subset,), uq.as_xy(Subset(dataset, range(60)))):
        estimator = create_estimator(
            name, [create_imagenet_network(0), create_imagenet_network(1)], preprocess=PREPROCESS
        )
        classifier = fit_without_warnings(estimator, *data)
        assert classifier.head_origin_ == "pretrained"
        assert (classifier.classes_ == WORDNET).all()
        assert classifier.score(*data) > 0.8


@parametrize_classifiers
def test_other_task_on_imagenet_model_trains_a_new_head(name):
    classifier = create_estimator(
        name, [create_imagenet_network(0), create_imagenet_network(1)]
    ).fit(X, Y)
    assert (classifier.head_origin_, len(classifier.classes_)) == ("new", 10)
    assert classifier.score(X_TEST, Y_TEST) > 0.85


@parametrize_classifiers
def test_head_at_chance_level_raises_unless_head_is_given(name):
    models = [DigitNet(), DigitNet()]
    with pytest.raises(ValueError, match="class order.*preprocessing.*classes=.*head='new'"):
        create_estimator(name, models).fit(X, Y)
    assert (
        fit_without_warnings(create_estimator(name, models, head="new"), X, Y).head_origin_ == "new"
    )
    forced = create_estimator(name, models, head="pretrained")
    if hasattr(forced, "assume_held_out"):  # It calibrates.
        with pytest.raises(ValueError, match="chance level"):
            fit_without_warnings(forced, X, Y)
    else:
        assert forced.fit(X, Y).head_origin_ == "pretrained"


@parametrize_classifiers
def test_feature_extractor_gets_a_new_head(name):
    extractor = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Flatten(), nn.LayerNorm(108))
    classifier = fit_without_warnings(create_estimator(name, [extractor, extractor]), X, Y)
    assert classifier.head_origin_ == "new"
    assert classifier.score(X_TEST, Y_TEST) > 0.85


@pytest.mark.parametrize("architecture", ["resnet18", "mobilenetv3_small_050"])
def test_timm_model_without_classifier_yields_its_features(architecture):
    model, x = timm.create_model(architecture, num_classes=0).eval(), torch.randn(6, 3, 32, 32)
    classifier = uq.SoftmaxClassifier(model).fit(x, [0, 1] * 3)
    assert classifier.head_origin_ == "new"
    assert_close(classifier.backbone_.transform(x), model(x).detach())


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"classes": list("abc")}, None, "3 labels"),
        ({"classes": [1] * 10}, None, r"duplicates \[1\]"),
        ({"classes": WORDS}, np.array(["x"] * len(Y)), "not among the classes"),
        ({"head": "pretrained"}, WORDS[Y % 3], "classes="),
        ({"head": "new"}, None, "requires y"),
        ({"head": "new"}, Y * 0, "one class"),
    ],
)
def test_invalid_labels_raise(options, labels, message):
    with pytest.raises(ValueError, match=message):
        create_estimator("softmax", **options).fit(X, labels)


def test_string_labels_for_integer_classes_raise():
    with pytest.raises(ValueError, match="not of the same type"):
        get_fitted_estimator("softmax").score(X, WORDS[Y])
