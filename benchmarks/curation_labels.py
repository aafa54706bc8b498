"""find_label_issues versus cleanlab: on injected noise, and on crowd workers' votes.

Both get the same logits or features, so no time includes the trunk. Times are CPU seconds.
"""

import time

import numpy as np
import pandas as pd
import torch
from cleanlab import filter as cleanlab_filter
from cleanlab.count import estimate_cv_predicted_probabilities
from cleanlab.rank import get_label_quality_scores
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import posthoc_uq as uq
from benchmarks.quality import cases
from benchmarks.tables import report_table, suppress_warnings

CASE_NAMES = ["resnet20", "lenet-fashion", *cases.IMAGENET_CASE_NAMES]
NOISE_SETTINGS = [("uniform", 0.02), ("uniform", 0.2), ("pair", 0.02), ("pair", 0.2)]
SEEDS = range(3)
NEW_HEAD_CLASS_COUNT = 100


def inject_noise(y, kind, rate, seed):
    """Replace a fraction of `y` by any other class, or by the next class for "pair"."""
    rng, class_count = np.random.default_rng(seed), y.max() + 1
    offsets = rng.integers(1, class_count, len(y)) if kind == "uniform" else 1
    return np.where(rng.random(len(y)) < rate, (y + offsets) % class_count, y)


def run_ours(estimator, X, y):
    table = uq.find_label_issues(estimator, X, y)
    return table.is_issue.to_numpy(), table.score.to_numpy()


def run_cleanlab(proba, y, score="self_confidence"):
    is_issue = cleanlab_filter.find_label_issues(y, proba, n_jobs=1)
    return is_issue, -get_label_quality_scores(y, proba, method=score)


def create_pretrained_runners(logits):
    estimator = uq.SoftmaxClassifier("logits").fit(logits[:1])
    return {
        "ours": lambda y: run_ours(estimator, logits, y),
        "cleanlab": lambda y: run_cleanlab(softmax(logits, axis=1), y),
    }


def create_new_head_runners(features, y):
    """The head is trained on `y` beforehand; the time is that of the five folds and the scores."""
    estimator = uq.SoftmaxClassifier().fit(features, y)
    classifier = make_pipeline(StandardScaler(), LogisticRegression())
    return {
        "ours": lambda y: run_ours(estimator, features, y),
        "cleanlab": lambda y: run_cleanlab(
            estimate_cv_predicted_probabilities(features, y, classifier, seed=0), y
        ),
    }


def measure_runners(runners, y, is_wrong, **keys):
    """Return one record per runner."""
    records = []
    for method, run in runners.items():
        start_time = time.process_time()
        is_issue, scores = run(y)
        milliseconds = 1000 * (time.process_time() - start_time)
        metrics = {
            "F1": 100 * f1_score(is_wrong, is_issue),
            "AUROC": 100 * roc_auc_score(is_wrong, scores),
            "AP": 100 * average_precision_score(is_wrong, scores),
            "ms": milliseconds,
        }
        records.append({**keys, "method": method, **metrics})
    return records


def read_votes(args, paths):
    """Return whether each image was reviewed, and whether under 3 of 5 chose only its label."""
    votes = pd.read_csv(args.data / "imagenet_val_votes.csv")
    counts = votes.set_index(votes.path.map(lambda path: str(args.data / path))).given
    counts = counts.reindex(list(map(str, paths)))
    return counts.notna().to_numpy(), (counts < 3).to_numpy()


def evaluate_votes(name, logits, y, is_reviewed, is_wrong):
    proba = softmax(logits, axis=1)
    results = {method: run(y) for method, run in create_pretrained_runners(logits).items()}
    results["cleanlab, margin"] = run_cleanlab(proba, y, "normalized_margin")
    return [
        {
            "network": name,
            "method": method,
            "issues": int(is_issue.sum()),
            "precision": 100 * is_wrong[is_issue].mean(),
            "F1": 100 * f1_score(is_wrong, is_issue),
            "AUROC": 100 * roc_auc_score(is_wrong, scores),
            "AP": 100 * average_precision_score(is_wrong, scores),
            "F1, reviewed": 100 * f1_score(is_wrong[is_reviewed], is_issue[is_reviewed]),
            "AP, reviewed": 100
            * average_precision_score(is_wrong[is_reviewed], scores[is_reviewed]),
        }
        for method, (is_issue, scores) in results.items()
    ]


def summarize_records(records):
    """Return "ours / cleanlab" for each metric, averaged over the seeds."""
    means = pd.DataFrame(records).groupby(["method", "network", "noise"], sort=False).mean()
    ours, cleanlab = (means.xs(method) for method in ("ours", "cleanlab"))
    table = ours.map("{:.1f} / ".format) + cleanlab.map("{:.1f}".format)
    return table.assign(**{"time ratio": (ours.ms / cleanlab.ms).map("{:.2f}".format)})


def main():
    parser = cases.create_case_parser(__doc__)
    parser.set_defaults(cases=CASE_NAMES)
    args = parser.parse_args()
    suppress_warnings()
    pretrained_records, new_head_records, vote_records = [], [], []
    for name in args.cases:
        case = cases.load_case(args, name)
        extract_features, last_layer = cases.split_last_layer(case.backbone, case.X)
        features, y = extract_features(case.X).numpy(), case.y
        logits = last_layer(torch.from_numpy(features)).numpy()
        if isinstance(case.X, np.ndarray):  # The paths of ImageNet's images.
            is_reviewed, is_wrong = read_votes(args, case.X)
            vote_records += evaluate_votes(name, logits, y, is_reviewed, is_wrong)
            # A known label error would count as a false positive among the injected ones.
            features, logits, y = features[~is_wrong], logits[~is_wrong], y[~is_wrong]
        runners = create_pretrained_runners(logits)
        for run in runners.values():  # The first call imports modules and allocates buffers.
            run(y)
        for kind, rate in NOISE_SETTINGS:
            for seed in SEEDS:
                noisy = inject_noise(y, kind, rate, seed)
                keys = {"network": name, "noise": f"{kind} {rate:.0%}"}
                pretrained_records += measure_runners(runners, noisy, noisy != y, **keys)
        features, y = features[y < NEW_HEAD_CLASS_COUNT], y[y < NEW_HEAD_CLASS_COUNT]
        for kind in ("uniform", "pair"):
            noisy = inject_noise(y, kind, 0.1, 1)
            labels = np.unique(noisy, return_inverse=True)[1]  # cleanlab needs every class.
            runners = create_new_head_runners(features, labels)
            keys = {"network": name, "noise": f"{kind} 10%"}
            new_head_records += measure_runners(runners, labels, noisy != y, **keys)
    report_table(args, "label_issues_pretrained", summarize_records(pretrained_records))
    report_table(args, "label_issues_new_head", summarize_records(new_head_records))
    report_table(args, "label_issues_votes", pd.DataFrame(vote_records), "{:.1f}")


if __name__ == "__main__":
    main()
