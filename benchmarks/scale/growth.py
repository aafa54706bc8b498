"""Time and memory as each dimension of the problem grows tenfold. Each job has its own process."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import torch
from torch import nn

import posthoc_uq as uq
from benchmarks.speed.harness import measure_seconds, track_added_memory
from benchmarks.tables import add_output_argument, report_table, suppress_warnings

BASE_SIZES = {"samples": 2000, "classes": 100, "features": 512, "members": 3, "rho": 10}
SCALED_SIZES = [
    ("samples", 20_000),
    ("classes", 2184),
    ("classes", 21_841),
    ("features", 5120),
    ("members", 30),
    ("rho", 100),
]
ESTIMATOR_FACTORIES = {
    "softmax": lambda members, rho: uq.SoftmaxClassifier(members[0]),
    "SDC": lambda members, rho: uq.SDCClassifier(members[0], rho=rho),
    "MC dropout": lambda members, rho: uq.MCDropoutClassifier(members[0]),
    "Laplace": lambda members, rho: uq.LaplaceClassifier(members[0]),
    "ensemble": lambda members, rho: uq.EnsembleClassifier(members),
    "MCA": lambda members, rho: uq.MCAClassifier(members, align=True),
    "OOD detector": lambda members, rho: uq.OODDetector(members[0]),
    "APS": lambda members, rho: uq.ConformalClassifier(
        uq.CalibratedClassifier(uq.SoftmaxClassifier(members[0])), conformity="aps"
    ),
}
AFFECTED_ESTIMATORS = {"members": ("ensemble", "MCA"), "rho": ("SDC",)}  # By default, all.


def generate_problem(sample_count, class_count, feature_count, member_count=1):
    """Return linear backbones, features, and the first backbone's labels with 20 % label noise."""
    torch.manual_seed(0)
    layers = [
        nn.Linear(feature_count, class_count).requires_grad_(False) for _ in range(member_count)
    ]
    X = torch.randn(sample_count, feature_count).relu_()
    y = torch.cat([layers[0](batch).argmax(1) for batch in X.split(500)])
    y[::5] = y[::5].roll(1)
    return [uq.Backbone(layer, head="pretrained") for layer in layers], X, y


def measure_job(job):
    """Return the formatted time and added memory of `job`."""
    suppress_warnings()
    uq.SDCClassifier().fit(torch.rand(200, 4), torch.arange(200) % 2)  # Triggers the lazy imports.
    with track_added_memory() as peak:
        seconds = measure_seconds(job)
    return f"{seconds:.2f} s, {peak[0]:.0f} MB"


def measure_estimator(name, sizes):
    dimensions = ("samples", "classes", "features", "members")
    members, X, y = generate_problem(*(sizes[dimension] for dimension in dimensions))
    estimator = ESTIMATOR_FACTORIES[name](members, sizes["rho"])
    method_name = "predict_set" if name == "APS" else "predict_uncertainty"
    return measure_job(lambda: getattr(estimator.fit(X, y), method_name)(X))


def measure_large_dropout():
    (backbone,), X, _ = generate_problem(20_000, 1000, 512)
    return measure_job(lambda: uq.MCDropoutClassifier(backbone).fit(X[:9]).predict_uncertainty(X))


def measure_large_laplace():
    (backbone,), X, _ = generate_problem(5000, 1000, 2048)
    return measure_job(lambda: uq.LaplaceClassifier(backbone).fit(X).predict_uncertainty(X))


def measure_large_knn():
    X, queries = torch.rand(100_000, 2048), torch.rand(1000, 2048)
    detector = uq.OODDetector(method="knn")
    return measure_job(lambda: detector.fit(X, X_cal=queries[:20]).predict_uncertainty(queries))


def measure_image_stream():
    model = nn.Sequential(
        nn.Conv2d(3, 512, 32, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    )
    images = torch.rand(50, 3, 224, 224)
    batches = ((images + offset, torch.arange(50) % 10) for offset in torch.linspace(0, 1, 400))
    return measure_job(lambda: uq.SDCClassifier(uq.Backbone(model, head="pretrained")).fit(batches))


LARGE_JOBS = {
    "SDC, fit on a stream of 20,000 images of 224 × 224": measure_image_stream,
    "MC dropout, S = 100: 20,000 samples, 512 × 1000": measure_large_dropout,
    "Laplace, fit and predict: 5,000 samples, 2048 × 1000": measure_large_laplace,
    "kNN, fit on 100,000 × 2048, and 1,000 queries": measure_large_knn,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_argument(parser)
    args, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["posthoc_uq.auto", "torch._dynamo"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:

        def measure_estimators(names, sizes):
            return {
                name: executor.submit(measure_estimator, name, sizes).result() for name in names
            }

        columns = {"base size": measure_estimators(ESTIMATOR_FACTORIES, BASE_SIZES)}
        for dimension, size in SCALED_SIZES:
            names = AFFECTED_ESTIMATORS.get(dimension, ESTIMATOR_FACTORIES)
            sizes = BASE_SIZES | {dimension: size}
            columns[f"{dimension} {size}"] = measure_estimators(names, sizes)
        report_table(args, "growth", pd.DataFrame(columns).fillna("").rename_axis("estimator"))
        rows = [(title, executor.submit(job).result()) for title, job in LARGE_JOBS.items()]
        report_table(args, "memory", pd.DataFrame(rows, columns=["job", "time, added memory"]))


if __name__ == "__main__":
    main()
