"""OOD detection against pytorch-ood: fit on half of the held-out samples, test on the others."""

from functools import partial

import numpy as np
import pandas as pd
import torch

import posthoc_uq as uq
from benchmarks.quality.cases import create_case_parser, load_case, split_indices, split_last_layer
from benchmarks.quality.peer_detectors import create_baseline_fitters
from benchmarks.tables import report_table, suppress_warnings
from posthoc_uq import metrics
from posthoc_uq.ood.selection import SCORES

# These loop over the classes with a features × features matrix each: hours at 1,000 classes.
PER_CLASS_BASELINES = ("mahalanobis", "relative_mahalanobis", "gmm")


def evaluate_score(compute_score, case, test_indices):
    """Return the AUROC and FPR of one OOD score in percent, averaged over the OOD datasets."""
    id_scores = compute_score(case.X[test_indices])
    ood_scores = {name: compute_score(X) for name, X in (case.near_ood | case.far_ood).items()}
    aurocs, fprs = (
        {name: 100 * metric(id_scores, scores) for name, scores in ood_scores.items()}
        for metric in (metrics.ood_auroc, metrics.ood_fpr)
    )
    row = {"AUROC": np.mean(list(aurocs.values()))}
    for title, values in (("AUROC", aurocs), ("FPR", fprs)):
        for category, names in (("near-OOD", case.near_ood), ("far-OOD", case.far_ood)):
            row[f"{title}, {category}"] = np.mean([values[name] for name in names])
    return row


def evaluate_detectors(case):
    """Return one table of posthoc-uq's scores, and one of pytorch-ood's."""
    (fit_indices, test_indices), rows, baseline_rows = split_indices(len(case.y)), {}, {}
    X_fit, y_fit = case.X[fit_indices], case.y[fit_indices]
    for method in ("auto", *SCORES):
        detector = uq.OODDetector(case.backbone, method=method).fit(X_fit, y_fit)
        rows[method] = evaluate_score(detector.predict_uncertainty, case, test_indices)
    extract_features, last_layer = split_last_layer(case.backbone, case.X)

    def score_in_batches(function, X):  # DICE allocates samples × classes × features.
        return torch.cat([function(x) for x in extract_features(X).split(32)])

    targets = torch.from_numpy(np.unique(y_fit, return_inverse=True)[1])
    for name, fit in create_baseline_fitters(last_layer, max(1, len(y_fit) // 1000)).items():
        if name in PER_CLASS_BASELINES and last_layer.out_features > 100:
            continue
        try:
            compute_score = partial(score_in_batches, fit(extract_features(X_fit), targets))
            baseline_rows[name] = evaluate_score(compute_score, case, test_indices)
        except Exception as error:  # Several baselines require samples of every class.
            print(f"pytorch-ood's {name} raised {error!r:.100}")
    return pd.DataFrame(rows).T, pd.DataFrame(baseline_rows).T


def main():
    args = create_case_parser(__doc__).parse_args()
    suppress_warnings()
    summary_rows, aurocs = [], {}
    for name in args.cases:
        table, baselines = evaluate_detectors(load_case(args, name))
        aurocs[name] = table["AUROC"]
        best_score, best_baseline = aurocs[name].drop("auto").idxmax(), baselines["AUROC"].idxmax()
        for title, row in (
            ("auto", table.loc["auto"]),
            (f"best single score: {best_score}", table.loc[best_score]),
            (f"best of pytorch-ood: {best_baseline}", baselines.loc[best_baseline]),
        ):
            summary_rows.append({"network": name, "detector": title, **row})
        report_table(args, "ood", pd.DataFrame(summary_rows))
        report_table(args, "ood_scores", pd.DataFrame(aurocs).rename_axis("method"))


if __name__ == "__main__":
    main()
