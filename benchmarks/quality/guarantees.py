"""Coverage, false alarm rate and selective risk over random splits, with and without dependence.

Features are extracted once, and every estimator is fitted on them with the network's last layer
as its model. The OOD score therefore has no layer statistics.
"""

import numpy as np
import pandas as pd

import posthoc_uq as uq
from benchmarks import datasets
from benchmarks.quality.cases import split_indices
from benchmarks.quality.dependent_data import create_cifar_scenarios, create_gtsrb_scenario
from benchmarks.tables import report_table, suppress_warnings

SOFTMAX = uq.SoftmaxClassifier("logits")
CONFORMAL_OPTIONS = {
    "LAC": {},
    "LAC, allow_empty": {"allow_empty": True},
    "APS": {"conformity": "aps"},
    "RAPS": {"conformity": "raps"},
    "LAC, allow_empty, per_class": {"allow_empty": True, "per_class": True},
}
DEFAULT_MAX_ERROR = 0.02
DEPENDENT_MAX_ERROR = 0.05  # A few hundred groups rarely certify 0.02, and so never violate it.
DEPENDENT_NOTES = """\
Each cell is a percentage, as mean ± standard error over the splits, for AutoUQClassifier with
max_error=0.05. A fit has 1,000 CIFAR-10 images, 400 groups of versions of one image, or half of the
GTSRB tracks that the network was not trained on. Only "grouped" and "GTSRB tracks" pass groups=.
"imbalanced" has a class ratio of 50 to 1, and "resampled" passes those samples in a loader with a
class-balancing WeightedRandomSampler. Every rate is for a random sample of a random group, under
the scenario's class prior. Coverage, false alarm rate and acceptance rate use the held-out groups.
A violation is a split whose error rate on accepted samples exceeds max_error. "population" takes
that error rate over all groups, the fitted ones included: 10,000 for CIFAR-10, and every evaluated
GTSRB track. It tends to underestimate the violation rate, as calibration and evaluation overlap.
"held-out" omits the fitted groups, and tends to overestimate it, as it adds sampling noise.
"""


def create_backbone(population):
    return uq.Backbone(population.last_layer, head="pretrained", cache=False)


def is_violation(is_error, is_accepted, max_error, weights=1):
    """Return whether the weighted error rate of the accepted samples exceeds `max_error`."""
    return np.sum(weights * (is_error & is_accepted)) > max_error * np.sum(weights * is_accepted)


def assess_samples(clf, X, y):
    """Return boolean arrays: whether each sample is covered, OOD, accepted and misclassified."""
    table = clf.assess(X)
    is_covered = [label in labels for label, labels in zip(y.tolist(), table["prediction_set"])]
    columns = (is_covered, table["is_ood"], table["accept"], table["label"] != y)
    return np.array(columns, bool)


def evaluate_independent_split(population, logits, seed):
    """Return each rate on one random half, by its name and its target percentage."""
    fit_indices, test_indices = split_indices(len(logits), seed)
    X_fit, y_fit = population.features[fit_indices], population.labels[fit_indices]
    X_test, y_test = population.features[test_indices], population.labels[test_indices]
    fit_logits, test_logits, rates = logits[fit_indices], logits[test_indices], {}
    for name, options in CONFORMAL_OPTIONS.items():
        clf = uq.ConformalClassifier(SOFTMAX, **options).fit(fit_logits, y_fit)
        is_covered = clf.predict_set(test_logits)[np.arange(len(y_test)), y_test]
        rates[f"coverage: {name}", "≥ 90"] = is_covered.mean()
    rates |= {(f"class {k}", "≥ 90"): is_covered[y_test == k].mean() for k in np.unique(y_test)}

    is_accepted = uq.SelectiveClassifier(SOFTMAX).fit(fit_logits, y_fit).accept(test_logits)
    is_error = test_logits.argmax(1) != y_test
    rates["acceptance rate at max_error=0.02", ""] = is_accepted.mean()
    rates["violation rate on the test samples", ""] = is_violation(
        is_error, is_accepted, DEFAULT_MAX_ERROR
    )

    # The false alarm rate does not depend on the sample count, so a subset saves time.
    detector = uq.OODDetector(create_backbone(population)).fit(X_fit[:1000], y_fit[:1000])
    rates["false alarm rate", "5"] = np.mean(detector.predict(X_test) == -1)

    clf = uq.AutoUQClassifier(create_backbone(population)).fit(X_fit, y_fit)
    outcomes = assess_samples(clf, population.features, population.labels)
    is_covered, is_ood, is_accepted, is_error = outcomes[:, test_indices]
    rates["AutoUQ: coverage", "≥ 90"] = is_covered.mean()
    rates["AutoUQ: false alarm rate", "5"] = is_ood.mean()
    rates["AutoUQ: acceptance rate", ""] = is_accepted.mean()
    rates["AutoUQ: violation rate on the test samples", ""] = is_violation(
        is_error, is_accepted, DEFAULT_MAX_ERROR
    )
    *_, is_accepted, is_error = outcomes
    rates["AutoUQ: violation rate on all samples", "≤ 10"] = is_violation(
        is_error, is_accepted, DEFAULT_MAX_ERROR
    )
    return rates


def evaluate_independent_data(population, split_count):
    """Return the table "guarantees"; of the classes, it has the least and the most covered."""
    logits = population.last_layer(population.features).numpy()
    records = [evaluate_independent_split(population, logits, s) for s in range(split_count)]
    percentages = 100 * pd.DataFrame(records, dtype=float)
    table = pd.DataFrame({"mean (%)": percentages.mean(), "standard error": percentages.sem()})
    table.index = pd.MultiIndex.from_tuples(table.index, names=["metric", "target (%)"])
    classes = table[table.index.get_level_values(0).str.startswith("class")].sort_values("mean (%)")
    extremes = classes.iloc[[0, -1]].rename(lambda name: f"per_class, {name}", level=0)
    others, coverage_count = table.drop(classes.index), len(CONFORMAL_OPTIONS)
    return pd.concat([others[:coverage_count], extremes, others[coverage_count:]])


def evaluate_dependent_split(scenario, seed):
    """Return the rates of one AutoUQClassifier, as `DEPENDENT_NOTES` defines them."""
    population, rng = scenario.population, np.random.default_rng(seed)
    X, y, group_ids = population.features, population.labels, population.group_ids
    fit_indices = population.draw_fit_indices(scenario.group_count, rng)
    arguments = scenario.create_fit_arguments(
        X[fit_indices], y[fit_indices], group_ids[fit_indices]
    )
    clf = uq.AutoUQClassifier(create_backbone(population), max_error=DEPENDENT_MAX_ERROR)
    indices = population.draw_evaluation_indices(rng)
    outcomes = assess_samples(clf.fit(**arguments), X[indices], y[indices])
    *_, is_accepted, is_error = outcomes
    is_population_violation = is_violation(
        is_error, is_accepted, DEPENDENT_MAX_ERROR, population.compute_weights(indices)
    )
    is_held_out = ~np.isin(group_ids[indices], group_ids[fit_indices])
    is_covered, is_ood, is_accepted, is_error = outcomes[:, is_held_out]
    weights = population.compute_weights(indices[is_held_out])
    return {
        "coverage (≥ 90)": np.average(is_covered, weights=weights),
        "false alarm rate (≤ 5)": np.average(is_ood, weights=weights),
        "violation rate, population (≤ 10)": is_population_violation,
        "violation rate, held-out": is_violation(
            is_error, is_accepted, DEPENDENT_MAX_ERROR, weights
        ),
        "acceptance rate": np.average(is_accepted, weights=weights),
    }


def evaluate_scenario(scenario, split_count):
    """Return "mean ± standard error" of each rate, in percent."""
    records = [evaluate_dependent_split(scenario, seed) for seed in range(split_count)]
    percentages = 100 * pd.DataFrame(records, dtype=float)
    return percentages.mean().map("{:.2f}".format) + percentages.sem().map(" ± {:.2f}".format)


def main():
    parser = datasets.create_data_parser(__doc__)
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    suppress_warnings()
    scenarios = create_cifar_scenarios(args) | {"GTSRB tracks": create_gtsrb_scenario(args)}
    table = evaluate_independent_data(scenarios.pop("independent").population, args.splits)
    report_table(args, "guarantees", table)
    rows = {name: evaluate_scenario(scenario, args.splits) for name, scenario in scenarios.items()}
    report_table(args, "guarantees_dependent", pd.DataFrame(rows).T.rename_axis("data"))
    print(f"\n{DEPENDENT_NOTES}")
    if args.out:
        (args.out / "guarantees_dependent_notes.txt").write_text(DEPENDENT_NOTES, "utf-8")


if __name__ == "__main__":
    main()
