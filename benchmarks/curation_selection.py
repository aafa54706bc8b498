"""Active learning with a new head: select_samples versus random selection and top entropy."""

import time

import numpy as np
import pandas as pd

import posthoc_uq as uq
from benchmarks import datasets
from benchmarks.quality.cases import create_case_parser
from benchmarks.tables import aggregate_records, report_table, suppress_warnings

NETWORK_NAMES = ["resnet18", "efficientnet_b0", "regnety_002"]
DATASET_NAMES = ["cifar10", "fashion"]
PREPROCESS = {
    "input_size": (3, 64, 64),
    "mean": datasets.IMAGENET_MEAN,
    "std": datasets.IMAGENET_STD,
}
SAMPLE_COUNT, POOL_SIZE = 4000, 2000
BATCH_SIZE, LABEL_COUNT = 40, 200
SEEDS = range(5)


def select_random(estimator, pool, labeled, rng):
    return rng.choice(np.setdiff1d(np.arange(len(pool)), labeled), BATCH_SIZE, replace=False)


def select_top_entropy(estimator, pool, labeled, rng):
    entropy = estimator.predict_uncertainty(pool)
    entropy[labeled] = -np.inf
    return entropy.argsort()[-BATCH_SIZE:]


STRATEGIES = {
    "random": select_random,
    "top entropy": select_top_entropy,
    "select_samples": lambda estimator, pool, *_: uq.select_samples(estimator, pool, BATCH_SIZE),
}


def run_active_learning(select, features, y, seed):
    """Return the test accuracy; a seed fixes the pool and the first, random batch."""
    rng = np.random.default_rng(seed)
    pool, test = np.split(rng.permutation(len(y)), [POOL_SIZE])
    labeled = np.arange(BATCH_SIZE)
    while True:
        estimator = uq.SoftmaxClassifier().fit(features[pool[labeled]], y[pool[labeled]])
        if len(labeled) >= LABEL_COUNT:
            return 100 * estimator.score(features[test], y[test])
        labeled = np.append(labeled, select(estimator, features[pool], labeled, rng))


def measure_large_pool():
    """Return the CPU seconds to select from 100,000 synthetic samples with 512 features."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 10, 100_000)
    features = rng.standard_normal((len(y), 512), np.float32)
    features[np.arange(len(y)), y] += 5
    estimator, records = uq.SoftmaxClassifier().fit(features[:200], y[:200]), []
    for count in (200, 10_000):
        start_time = time.process_time()
        uq.select_samples(estimator, features, count)
        records.append({"n_samples": count, "CPU seconds": time.process_time() - start_time})
    return pd.DataFrame(records)


def main():
    parser = create_case_parser(__doc__)
    parser.set_defaults(cases=NETWORK_NAMES)
    args = parser.parse_args()
    suppress_warnings()
    records = []
    for dataset in DATASET_NAMES:
        pixels, y = (x[:SAMPLE_COUNT] for x in datasets.read_dataset(args, dataset))
        images = pixels.mul(255).round().byte().expand(-1, 3, -1, -1)
        for name in args.cases:
            backbone = uq.Backbone(name, preprocess=PREPROCESS, head_layers=1, cache=args.cache)
            features = backbone.fit_transform(images)
            for seed in SEEDS:
                accuracies = {
                    strategy: run_active_learning(select, features, y, seed)
                    for strategy, select in STRATEGIES.items()
                }
                for baseline in ("random", "top entropy"):
                    gain = accuracies["select_samples"] - accuracies[baseline]
                    accuracies[f"gain over {baseline}"] = gain
                records.append({"data": dataset, "network": name, **accuracies})
    report_table(args, "sample_selection", aggregate_records(records, ["data", "network"]))
    report_table(args, "sample_selection_time", measure_large_pool(), "{:.1f}")


if __name__ == "__main__":
    main()
