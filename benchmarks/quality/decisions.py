"""Calibration against scikit-learn and probmetrics, and prediction sets against MAPIE."""

import functools

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import posthoc_uq as uq
from benchmarks.quality import peer_decisions as peers
from benchmarks.quality.cases import create_case_parser, load_case, split_indices
from benchmarks.tables import report_table, suppress_warnings
from posthoc_uq import metrics

SOFTMAX = uq.SoftmaxClassifier("logits")


def evaluate_methods(fitters, format_cell, fit_data, logits, y):
    """Return a table row. Some baselines raise if the calibration samples lack a class."""
    row = {}
    for name, fit in fitters.items():
        try:
            row[name] = format_cell(np.asarray(fit(*fit_data)(logits)), y)
        except (ValueError, IndexError, RuntimeError) as error:
            print(f"{name} raised {error!r:.100}")
            row[name] = "error"
    return row


def format_calibration(proba, y):
    """Return "log loss / ECE in percent"."""
    proba = proba.astype(float)
    ece = 100 * metrics.expected_calibration_error(y, proba)
    return f"{log_loss(y, proba, labels=range(proba.shape[1])):.4f} / {ece:.2f}"


def format_sets(sets, y):
    """Return "mean set size / coverage in percent"."""
    return f"{sets.sum(1).mean():.3f} / {100 * sets[np.arange(len(y)), y].mean():.1f}"


def fit_calibration(logits, y, method):
    return uq.CalibratedClassifier(SOFTMAX, method=method).fit(logits, y).predict_proba


def fit_sets(logits, y, conformity):
    clf = uq.ConformalClassifier(SOFTMAX, conformity=conformity, allow_empty=True)
    return clf.fit(logits, y).predict_set


CALIBRATION_FITTERS = {
    "uncalibrated": lambda logits, y: SOFTMAX.fit(logits, y).predict_proba,
    "temperature": functools.partial(fit_calibration, method="temperature"),
    "vector": functools.partial(fit_calibration, method="vector"),
    "top_label": functools.partial(fit_calibration, method="top_label"),
    "scikit-learn": peers.fit_scikit_learn_temperature,
} | {
    f"probmetrics {method}": functools.partial(peers.fit_probmetrics_calibrator, method=method)
    for method in ("temp-scaling", "ts-mix", "isotonic")
}
SET_FITTERS = {
    prefix + conformity: functools.partial(fit, conformity=conformity)
    for conformity in ("lac", "aps", "raps")
    for prefix, fit in (("", fit_sets), ("MAPIE ", peers.fit_mapie_sets))
}
TABLES = {
    "calibration": (CALIBRATION_FITTERS, format_calibration),
    "sets": (SET_FITTERS, format_sets),
}


def main():
    args = create_case_parser(__doc__).parse_args()
    suppress_warnings()
    rows = {table_name: [] for table_name in TABLES}
    for name in args.cases:
        case = load_case(args, name)
        logits = case.compute_logits()
        fit_data, test_data = ((logits[i], case.y[i]) for i in split_indices(len(logits)))
        for table_name, (fitters, format_cell) in TABLES.items():
            row = evaluate_methods(fitters, format_cell, fit_data, *test_data)
            rows[table_name].append({"network": name, **row})
    for table_name, table_rows in rows.items():
        report_table(args, table_name, pd.DataFrame(table_rows))


if __name__ == "__main__":
    main()
