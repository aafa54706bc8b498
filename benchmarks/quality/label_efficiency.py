"""The acceptance rate that a number of labels certifies at max_error=0.05, beside MAPIE's."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import posthoc_uq as uq
from benchmarks.quality.cases import IMAGENET_CASE_NAMES, create_case_parser, load_case
from benchmarks.quality.guarantees import is_violation
from benchmarks.quality.peer_decisions import fit_mapie_risk_control
from benchmarks.tables import report_table, suppress_warnings

MAX_ERROR = 0.05
LABEL_COUNTS = (1000, 2500)


def compute_best_acceptance_rate(logits, is_error):
    """Return the highest acceptance rate of a softmax threshold within MAX_ERROR, in hindsight."""
    error_counts = is_error[np.argsort(-softmax(logits, axis=1).max(1))].cumsum()
    counts = np.arange(1, len(logits) + 1)
    return counts.max(initial=0, where=error_counts <= MAX_ERROR * counts) / len(logits)


def create_rules(case, logits):
    """Return functions from fit indices to every sample's acceptance and predicted label."""
    confidence, y_pred = softmax(logits, axis=1).max(1), logits.argmax(1)

    def apply_estimator(clf, X, indices):
        table = clf.fit(X[indices], case.y[indices]).assess(X)
        return table["accept"].to_numpy(), table["label"].to_numpy()

    def apply_mapie(indices):
        is_correct = (y_pred == case.y)[indices]
        accept = fit_mapie_risk_control(confidence[indices], is_correct, MAX_ERROR)
        return accept(confidence), y_pred

    def create_auto(backbone):
        return uq.AutoUQClassifier(backbone, max_error=MAX_ERROR)

    return {
        "AutoUQ, images": lambda i: apply_estimator(create_auto(case.backbone), case.X, i),
        "AutoUQ, logits": lambda i: apply_estimator(create_auto("logits"), logits, i),
        "MAPIE": apply_mapie,
    }


def evaluate_split(apply_rule, y, label_count, seed):
    """Return the acceptance rate on the other samples, and whether the bound is violated."""
    fit_indices, test_indices = np.split(
        np.random.default_rng(seed).permutation(len(y)), [label_count]
    )
    is_accepted, y_pred = apply_rule(fit_indices)
    is_error = y_pred != y
    return {
        "accepted": is_accepted[test_indices].mean(),
        "accepts none": not is_accepted.any(),
        "violations, all": is_violation(is_error, is_accepted, MAX_ERROR),
        "violations, test": is_violation(
            is_error[test_indices], is_accepted[test_indices], MAX_ERROR
        ),
    }


def main():
    parser = create_case_parser(__doc__)
    parser.set_defaults(cases=IMAGENET_CASE_NAMES)
    parser.add_argument("--splits", type=int, default=200)
    parser.add_argument("--image-splits", type=int, default=5, help="for the slower image rows")
    args = parser.parse_args()
    suppress_warnings()
    rows = []
    for name in args.cases:
        case = load_case(args, name)
        logits = case.compute_logits()
        best_rate = compute_best_acceptance_rate(logits, logits.argmax(1) != case.y)
        for label_count in LABEL_COUNTS:
            for rule, apply_rule in create_rules(case, logits).items():
                split_count = args.image_splits if "images" in rule else args.splits
                records = [
                    evaluate_split(apply_rule, case.y, label_count, seed)
                    for seed in range(split_count)
                ]
                means = pd.DataFrame(records, dtype=float).mean()
                row = {"network": name, "labels": label_count, "rule": rule, "splits": split_count}
                rows.append(row | {"ratio": means["accepted"] / best_rate, **(100 * means)})
        report_table(args, "label_efficiency", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
