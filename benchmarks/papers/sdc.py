"""Tables 1 and 2 of the SDC paper (Zheng et al., 2021), and a sweep of ρ."""

import numpy as np

import posthoc_uq as uq
from benchmarks.datasets import create_data_parser, load_dataset
from benchmarks.networks import load_cifar_resnet
from benchmarks.tables import aggregate_records, report_table, suppress_warnings
from benchmarks.training import load_or_train_network
from posthoc_uq import metrics

MEASURES = {"Max.P": "least_confidence", "Ent.": "entropy", "D.Ent": "differential_entropy"}
OOD_DATASETS = {"mnist": "svhn", "cifar10": "tinyimagenet"}
# The paper's mean AUROCs, by dataset and method: misclassification detection, then OOD detection.
PUBLISHED_RESULTS = {
    ("mnist", "softmax"): ("97.52 / 97.38", "97.52 / 98.12"),
    ("mnist", "MC dropout"): ("97.74 / 97.64", "98.24 / 98.08"),
    ("mnist", "SDC"): ("97.75 / 97.74 / 94.84", "98.24 / 98.19 / 94.21"),
    ("cifar10", "softmax"): ("91.30 / 91.30", "87.50 / 88.70"),
    ("cifar10", "MC dropout"): ("89.54 / 89.42", "87.60 / 89.20"),
    ("cifar10", "SDC"): ("87.92 / 89.72 / 85.92", "92.52 / 90.36 / 88.44"),
}


def create_estimators(args, dataset, seed):
    """Return the estimators of one seed, and the network that was trained without DropConnect."""
    architecture = args.cifar_architecture if dataset == "cifar10" else "lenet"
    epochs = args.cifar_epochs if dataset == "cifar10" else args.epochs
    options = {"architecture": architecture, "epochs": epochs, "config": "sdc"}
    if architecture:
        model = load_or_train_network(args, dataset, seed, **options)
    else:
        model = load_cifar_resnet(args, 20)
    estimators = {
        "softmax": uq.SoftmaxClassifier(model),
        "MC dropout": uq.MCDropoutClassifier(model, random_state=seed),
        "SDC, default fine-tune": uq.SDCClassifier(model, random_state=seed),
        "SDC, paper's schedule": uq.SDCClassifier(model, schedule="paper", random_state=seed),
    }
    if architecture:
        sdc_model = load_or_train_network(args, dataset, seed, rho=10, **options)
        estimators["SDC, end-to-end"] = uq.SDCClassifier(sdc_model, epochs=0, random_state=seed)
    return estimators, model


def compute_aurocs(clf, X, y, X_ood):
    """Return a row of table 1 (misclassification) and of table 2 (OOD), in percent."""
    y_pred = clf.predict(X)
    misclassification, ood = {"accuracy": 100 * np.mean(y_pred == y)}, {}
    for title, measure in MEASURES.items():
        if title != "D.Ent" or isinstance(clf, uq.SDCClassifier):
            id_scores, ood_scores = (clf.predict_uncertainty(x, measure) for x in (X, X_ood))
            misclassification[title] = 100 * metrics.misclassification_auroc(y, y_pred, id_scores)
            ood[title] = 100 * metrics.ood_auroc(id_scores, ood_scores)
    return misclassification, ood


def summarize_estimator(clf, X, y, X_ood):
    """Return a row of the sweep of ρ."""
    misclassification, ood = compute_aurocs(clf, X, y, X_ood)
    return {
        "accuracy": misclassification["accuracy"],
        "ECE": -100 * metrics.neg_ece_scorer(clf, X, y),
        "misclassification, Ent.": misclassification["Ent."],
        "OOD, Ent.": ood["Ent."],
    }


def main():
    parser = create_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=40, help="for LeNet-5 on MNIST")
    parser.add_argument(
        "--cifar-architecture", help="a timm name to train (default: the pretrained ResNet-20)"
    )
    parser.add_argument("--cifar-epochs", type=int, default=100)
    args = parser.parse_args()
    suppress_warnings()
    records, sweep_records = {"sdc_misclassification": [], "sdc_ood": []}, []
    for dataset, ood_dataset in OOD_DATASETS.items():
        train_data, test_data = (load_dataset(args, dataset, split) for split in ("train", "test"))
        X_ood = load_dataset(args, ood_dataset, preprocess_as=dataset)[0]
        for seed in range(args.seeds):
            estimators, model = create_estimators(args, dataset, seed)
            for name, clf in estimators.items():
                rows = compute_aurocs(clf.fit(*train_data), *test_data, X_ood)
                for table_records, row in zip(records.values(), rows):
                    table_records.append({"data": dataset, "method": name, **row})
            for rho in (2, 5, 10, 20, 50):
                clf = uq.SDCClassifier(model, rho=rho, random_state=seed).fit(*train_data)
                row = summarize_estimator(clf, *test_data, X_ood)
                sweep_records.append({"data": dataset, "ρ": rho, **row})
    for index, (name, table_records) in enumerate(records.items()):
        table = aggregate_records(table_records, ["data", "method"])
        table["paper"] = [
            PUBLISHED_RESULTS[dataset, method.split(",")[0]][index]
            for dataset, method in table.index
        ]
        report_table(args, name, table)
    report_table(args, "sdc_rho", aggregate_records(sweep_records, ["data", "ρ"]))


if __name__ == "__main__":
    main()
