"""Jobs whose inputs are features or logits: 2048 features, 1000 classes.

Each group imports its own baseline libraries, so that the other groups run without them.
"""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import posthoc_uq as uq
from benchmarks.speed.harness import BenchmarkCase

OOD_METHODS = (
    *("msp", "max_logit", "energy", "gen", "mahalanobis", "relative_mahalanobis"),
    *("knn", "vim", "fdbd", "react", "scale"),
)
DISTANCE_METHODS = ("mahalanobis", "relative_mahalanobis", "knn")  # These need no logits.
COMPARABLE_METHODS = ("max_logit", "energy", "knn", "react", "scale")  # Defined as in pytorch-ood.


def _generate_logits(sample_count):
    logits, y = 3 * torch.randn(sample_count, 1000), torch.arange(sample_count) % 1000
    logits[range(sample_count), y] += 12
    return logits, y


def create_sub_network_cases(args):
    shapes = ((1000, 2048, 1000), (100, 2048, 1000), (10_000, 512, 10))
    for sample_count, feature_count, class_count in shapes:
        layer = nn.Linear(feature_count, class_count).to(args.device)
        x = torch.randn(sample_count, feature_count).relu()
        clf = uq.SDCClassifier(uq.Backbone(layer, device=args.device), epochs=0).fit(x)
        weights = [layer.weight * clf.get_masks(index)[0] * 10 / 9 for index in range(10)]

        @torch.inference_mode()
        def apply_masked_weights(x=x, weights=weights, bias=layer.bias):
            x = x.to(args.device)
            return sum(F.linear(x, weight, bias).softmax(1) for weight in weights) / 10

        yield BenchmarkCase(
            f"SDC, {sample_count:,} × {feature_count} × {class_count}",
            functools.partial(clf.predict_proba, x),
            {"loop, masked weights": apply_masked_weights},
            call_count=3,
        )


def create_calibration_error_cases(args):
    from torchmetrics.functional.classification import multiclass_calibration_error

    logits, y = _generate_logits(50_000)
    proba = logits.softmax(1)
    baseline = functools.partial(multiclass_calibration_error, proba, y, 1000)
    baselines = {
        "torchmetrics": baseline,
        "torchmetrics, validate_args=False": functools.partial(baseline, validate_args=False),
    }
    function = functools.partial(uq.metrics.expected_calibration_error, y, proba)
    yield BenchmarkCase("ECE, 50,000 × 1000", function, baselines)


def create_ood_score_cases(args):
    from benchmarks.quality.peer_detectors import create_baseline_fitters

    layer, y = nn.Linear(2048, 1000).requires_grad_(False), torch.arange(10_000) % 1000
    X_train = (30 * layer.weight[y] + torch.randn(10_000, 2048)).relu()
    X_test, X_cal = torch.randn(2, 1000, 2048).relu()
    backbone = uq.Backbone(layer, head="pretrained", device=args.device)
    fitters = create_baseline_fitters(layer, neighbor_count=1)
    for name in OOD_METHODS:
        detector = uq.OODDetector(backbone, method=name).fit(X_train, y, X_cal=X_cal[:20])
        x = (
            X_test[:20] if "mahalanobis" in name else X_test
        )  # The baseline takes minutes for 1,000.
        baselines = {"pytorch-ood": functools.partial(fitters[name](X_train, y), x)}
        if name not in DISTANCE_METHODS:
            baselines["last layer only"] = functools.partial(layer, x)
        yield BenchmarkCase(
            f"{name}, {len(x):,} samples",
            functools.partial(detector.predict_uncertainty, x),
            baselines,
            1e-2 if name in COMPARABLE_METHODS else None,
        )


def create_decision_cases(args):
    from benchmarks.quality import peer_decisions as peers

    logits, y = (values.numpy() for values in _generate_logits(15_000))
    fit_data, X_test = (logits[5000:], y[5000:]), logits[:5000]
    softmax = uq.SoftmaxClassifier(uq.Backbone("logits", device=args.device))
    baselines = {
        "scikit-learn": lambda: peers.fit_scikit_learn_temperature(*fit_data)(X_test[:9]),
        "probmetrics": lambda: peers.fit_probmetrics_calibrator(*fit_data)(X_test[:9]),
    }
    calibrated = uq.CalibratedClassifier(softmax)
    yield BenchmarkCase(
        "temperature, 10,000 samples",
        lambda: calibrated.fit(*fit_data).predict_proba(X_test[:9]),
        baselines,
        1e-2,
    )
    for name in ("lac", "aps", "raps"):
        conformal = uq.ConformalClassifier(softmax, conformity=name, allow_empty=True)
        yield BenchmarkCase(
            f"{name} sets, 10,000 + 5,000 samples",
            lambda clf=conformal: clf.fit(*fit_data).predict_set(X_test).mean(),
            {"MAPIE": lambda name=name: peers.fit_mapie_sets(*fit_data, name)(X_test).mean()},
            1e-3 if name == "lac" else None,
        )


GROUPS = {
    "sub_networks": create_sub_network_cases,
    "calibration_error": create_calibration_error_cases,
    "scores": create_ood_score_cases,
    "decisions": create_decision_cases,
}
