"""Tables 1 to 4 of the MCA paper (Tassi et al., 2023), its eq. 6, and a sweep of M."""

import numpy as np
import torch

import posthoc_uq as uq
from benchmarks import networks
from benchmarks.datasets import create_data_parser, load_dataset, preprocess_images, read_dataset
from benchmarks.speed.harness import measure_seconds
from benchmarks.tables import aggregate_records, report_table, suppress_warnings
from benchmarks.training import load_or_train_network
from posthoc_uq import metrics

ARCHITECTURES = {"cifar10": None, "fashion": "lenet", "mnist": "lenet", "gtsrb": "lenet-wide"}
DROPOUT_OPTIONS = {"rate": 0.5, "noise": "cascade", "n_samples": 100}
# One line per method: accuracy, confidence and ECE, then the confidence on correctly classified,
# OOD, quadrant-swapped and noisy images.
PUBLISHED_METHODS = ("baseline", "MC dropout", "ensemble", "MMCD", "MCA")
PUBLISHED_RESULTS = {
    "cifar10": """
        86.02 86.36  2.06  95.94 88.29 57.88 80.48
        85.65 70.57 15.11  82.79 35.72 38.56 33.01
        90.15 83.48  6.75  96.40 38.41 50.28 56.10
        89.70 69.84 19.87  83.48 24.34 35.63 28.92
        89.75 69.27 20.49  83.20 19.40 36.17 30.76""",
    "fashion": """
        90.23 89.76  1.88  96.18 54.69 73.93 91.35
        90.32 79.00 11.41  85.66 35.69 56.57 81.48
        92.99 86.87  6.34  95.06 49.83 55.71 58.49
        93.10 75.63 17.48  83.27 37.40 44.21 39.15
        92.96 69.88 23.09  77.12 32.83 37.83 35.99""",
    "mnist": """
        98.92 98.48  0.70  99.38 60.86 61.58 97.37
        98.96 95.01  3.99  96.00 44.93 49.39 88.79
        99.11 98.25  1.12  99.34 55.95 52.59 62.93
        99.13 94.78  4.48  95.88 48.23 43.02 58.45
        99.13 85.34 13.81  86.40 38.88 34.91 47.45""",
    "gtsrb": """
        93.41 97.17  3.87  99.79 56.87 53.63 50.21
        93.38 90.30  3.54  94.53 26.14 31.19 27.57
        94.68 92.55  2.59  99.20 34.12 39.98 29.96
        94.31 86.71  7.73  92.61 17.92 28.13 21.34
        94.62 77.56 17.18  84.87 16.14 21.69 17.76""",
}


def create_estimators(members, seed):
    return {
        "baseline": uq.SoftmaxClassifier(members[0]),
        "MC dropout": uq.MCDropoutClassifier(members[0], random_state=seed, **DROPOUT_OPTIONS),
        "ensemble": uq.EnsembleClassifier(members),
        "MMCD": uq.MMCDClassifier(members, random_state=seed, **DROPOUT_OPTIONS),
        "MCA": uq.MCAClassifier(members, align=False),
        "MCA, aligned": uq.MCAClassifier(members, align=True),
    }


def load_pool(args, dataset, architecture):
    """Return the networks from which each seed selects its members."""
    if architecture is None:
        return [networks.load_cifar_resnet(args, depth) for depth in networks.CIFAR_DEPTHS]
    options = {"architecture": architecture, "epochs": args.epochs}
    return [load_or_train_network(args, dataset, seed, **options) for seed in range(args.pool)]


def select_members(pool, member_count, rng):
    return [pool[index] for index in rng.permutation(len(pool))[:member_count]]


def compute_metrics(clf, X, y):
    proba = clf.predict_proba(X)
    return {
        "accuracy": 100 * np.mean(proba.argmax(1) == y),
        "confidence": 100 * metrics.average_confidence(proba),
        "ECE": 100 * metrics.expected_calibration_error(y, proba),
    }


def create_test_sets(args, dataset, pixels, seed):
    """Return the paper's four test sets, given the `pixels` of correctly classified images."""
    shift, generator = pixels.shape[-1] // 2, torch.Generator().manual_seed(seed)
    test_sets = {
        "correct": pixels,
        "OOD": read_dataset(args, "cifar100")[0][:1000],
        "swapped": pixels.roll((shift, shift), (2, 3)),
        "noisy": (pixels + 500 / 255 * torch.randn(pixels.shape, generator=generator)).clamp(0, 1),
    }
    return {name: preprocess_images(images, dataset) for name, images in test_sets.items()}


def compute_eq_6_accuracy(ensemble, X, y):
    """Return the accuracy of every head on every member's features, without feature averaging."""
    features = [torch.from_numpy(member.transform(X)) for member in ensemble.members_]
    heads = [member.head_.cpu() for member in ensemble.members_]
    proba = sum(head(x).softmax(1) for head in heads for x in features)
    return 100 * np.mean(proba.argmax(1).numpy() == y)


def measure_times(args):
    """Return records of each method's time on 100 CIFAR-10 images."""
    members = load_pool(args, "cifar10", args.cifar10_architecture)[: args.members]
    X = load_dataset(args, "cifar10")[0]
    estimators = {name: clf.fit(X[100:1100]) for name, clf in create_estimators(members, 0).items()}
    return [
        {"method": name, "ms": 1000 * measure_seconds(lambda clf=clf: clf.predict_proba(X[:100]))}
        for _ in range(9)
        for name, clf in estimators.items()
    ]


def evaluate_dataset(args, dataset, architecture):
    """Yield the table name and the contents of each record of one dataset."""
    pool, (X, y) = load_pool(args, dataset, architecture), load_dataset(args, dataset)
    X_train = load_dataset(args, dataset, "train")[0][:10_000]
    pixels = read_dataset(args, dataset)[0]
    for seed in range(args.seeds):
        rng = np.random.default_rng(seed)
        X_fit = X_train[rng.permutation(len(X_train))[: len(X_train) // 2]]
        estimators = create_estimators(select_members(pool, args.members, rng), seed)
        estimators = {name: clf.fit(X_fit) for name, clf in estimators.items()}
        correct_indices = rng.permutation(np.flatnonzero(estimators["baseline"].predict(X) == y))
        test_sets = create_test_sets(args, dataset, pixels[correct_indices[:1000]], seed)
        for name, clf in estimators.items():
            key = {"data": dataset, "method": name}
            yield "quality", key | compute_metrics(clf, X, y)
            confidences = {
                title: 100 * metrics.average_confidence(clf.predict_proba(images))
                for title, images in test_sets.items()
            }
            yield "confidence", key | confidences
        accuracies = {"ensemble": 100 * estimators["ensemble"].score(X, y)}
        accuracies["eq. 6"] = compute_eq_6_accuracy(estimators["ensemble"], X, y)
        yield "eq_6", {"data": dataset, **accuracies}
        for member_count in sorted({3, min(5, len(pool)), len(pool)}):
            estimators = create_estimators(select_members(pool, member_count, rng), seed)
            record = {"data": dataset, "M": member_count}
            for name in ("ensemble", "MCA", "MCA, aligned"):
                values = compute_metrics(estimators[name].fit(X_fit), X, y)
                record |= {name: values["accuracy"], f"{name}: ECE": values["ECE"]}
            yield "members", record


def evaluate_small_networks(args):
    """Yield the records of table 4."""
    (X, y), X_fit = load_dataset(args, "fashion"), load_dataset(args, "fashion", "train")[0][:5000]
    pool = load_pool(args, "fashion", args.small_architecture)
    for seed in range(args.seeds):
        members = select_members(pool, args.members, np.random.default_rng(seed))
        estimators = create_estimators(members, seed)
        for name in ("ensemble", "MMCD", "MCA", "MCA, aligned"):
            yield {"method": name, **compute_metrics(estimators[name].fit(X_fit), X, y)}


def add_published_results(table, column_slice):
    """Return `table` with the column "paper": the `column_slice` of `PUBLISHED_RESULTS`."""
    cells = {
        (dataset, name): " / ".join(line.split()[column_slice])
        for dataset, text in PUBLISHED_RESULTS.items()
        for name, line in zip(PUBLISHED_METHODS, text.strip().splitlines())
    }
    return table.assign(paper=[cells.get(key, "") for key in table.index])


def main():
    parser = create_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--members", type=int, default=5, help="M, selected from the pool by seed")
    parser.add_argument("--pool", type=int, default=10, help="networks trained on each dataset")
    parser.add_argument("--epochs", type=int, help="(default: 6 to 40, by dataset)")
    for dataset, default in ARCHITECTURES.items():
        help_text = f"a timm name (default: {default or 'the four pretrained ResNets'})"
        parser.add_argument(f"--{dataset}-architecture", default=default, help=help_text)
    parser.add_argument("--small-architecture", default="lenet-small", help="for table 4")
    args = parser.parse_args()
    suppress_warnings()
    records = {name: [] for name in ("quality", "confidence", "eq_6", "members")}
    for dataset in ARCHITECTURES:
        architecture = getattr(args, f"{dataset}_architecture")
        for name, record in evaluate_dataset(args, dataset, architecture):
            records[name].append(record)
    records["small"] = list(evaluate_small_networks(args))
    records["time"] = measure_times(args)
    for name, column_slice in (("quality", slice(3)), ("confidence", slice(3, 7))):
        table = aggregate_records(records[name], ["data", "method"])
        report_table(args, f"mca_{name}", add_published_results(table, column_slice))
    keys = {"time": ["method"], "small": ["method"], "eq_6": ["data"], "members": ["data", "M"]}
    for name, key in keys.items():
        report_table(args, f"mca_{name}", aggregate_records(records[name], key))


if __name__ == "__main__":
    main()
