"""Each method with its default parameters, on in-distribution images and on translated ones."""

import pandas as pd
from sklearn.base import clone
from torch.nn import functional as F

import posthoc_uq as uq
from benchmarks.quality.cases import create_case_parser, load_case, split_indices
from benchmarks.tables import report_table, suppress_warnings
from posthoc_uq import metrics

SHIFTED_CASE_NAMES = ("resnet20", "lenet-mnist", "lenet-fashion")
FLIPPED_CASE_NAMES = ("resnet20", "lenet-fashion")


def split_data(X, y):
    """Return the fit data and the test data."""
    return [(X[indices], y[indices]) for indices in split_indices(len(y))]


def create_estimators(backbone, includes_flip):
    estimators = {
        "softmax": uq.SoftmaxClassifier(backbone),
        "softmax + temperature": uq.CalibratedClassifier(uq.SoftmaxClassifier(backbone)),
        "sdc": uq.SDCClassifier(backbone),
        "mc_dropout": uq.MCDropoutClassifier(backbone),
        "laplace": uq.LaplaceClassifier(backbone),
    }
    if includes_flip:
        estimators["softmax + flip"] = uq.SoftmaxClassifier(clone(backbone).set_params(tta="flip"))
    return estimators


def evaluate_estimator(clf, X, y):
    """Return a table row, in percent."""
    table = clf.assess(X)
    return {
        "accuracy": 100 * (table["label"] == y).mean(),
        "ECE": -100 * metrics.neg_ece_scorer(clf, X, y),
        "AURC, entropy": 100 * metrics.aurc(y, table["label"], table["uncertainty"]),
        "AURC, confidence": 100 * metrics.aurc(y, table["label"], -table["confidence"]),
    }


def evaluate_fine_tuning(case):
    """Return SDC's accuracy on images translated by 2 pixels, without and with fine-tuning."""
    fit_data, test_data = split_data(F.pad(case.X, (2, -2, 2, -2)), case.y)
    estimators = {f"epochs={n!r}": uq.SDCClassifier(case.backbone, epochs=n) for n in (0, "auto")}
    return {name: 100 * clf.fit(*fit_data).score(*test_data) for name, clf in estimators.items()}


def main():
    args = create_case_parser(__doc__).parse_args()
    suppress_warnings()
    rows, shifted_rows = [], []
    for name in args.cases:
        case = load_case(args, name)
        fit_data, test_data = split_data(case.X, case.y)
        for method, clf in create_estimators(case.backbone, name in FLIPPED_CASE_NAMES).items():
            row = evaluate_estimator(clf.fit(*fit_data), *test_data)
            rows.append({"network": name, "method": method, **row})
        if name in SHIFTED_CASE_NAMES:
            shifted_rows.append({"network": name, **evaluate_fine_tuning(case)})
        report_table(args, "defaults", pd.DataFrame(rows), float_format="{:.3f}")
    report_table(args, "shifted", pd.DataFrame(shifted_rows))


if __name__ == "__main__":
    main()
