"""Jobs whose inputs are images.

Each group imports its own baseline libraries, so that the other groups run without them.
"""

import copy
from functools import partial

import torch
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

import posthoc_uq as uq
from benchmarks.datasets import load_dataset
from benchmarks.networks import CIFAR_DEPTHS, load_cifar_resnet
from benchmarks.speed.harness import BenchmarkCase
from benchmarks.speed.images import load_photos
from benchmarks.speed.plain import (
    create_eval_transform,
    create_plain_baselines,
    load_pretrained_model,
    run_batches,
    split_resnet,
)

MODELS = {
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
    "ViT-tiny": "vit_tiny_patch16_224",
    "MobileNetV3": "mobilenetv3_small_100",
}


def _create_sdc_case(args, title, model, X, baselines):
    """Return a case that computes SDC's probabilities and then its uncertainty."""
    clf = uq.SDCClassifier(uq.Backbone(model, device=args.device), epochs=0).fit(X)

    def predict_outputs():
        return clf.predict_proba(X), clf.predict_uncertainty(X)

    return BenchmarkCase(f"SDC, {title}", predict_outputs, baselines, None)


def create_trunk_cases(args):
    X = load_photos(args, 100)
    for title, name in MODELS.items():
        model = load_pretrained_model(args, name)
        baselines = create_plain_baselines(args, model, X)
        yield _create_sdc_case(args, f"{title}, 100 samples", model, X, baselines)
        clf = uq.SDCClassifier(uq.Backbone(model, device=args.device), epochs=0).fit(X[:1])
        baselines = {"model(x)": partial(run_batches, args, model, [X[:1]])}
        function = partial(clf.predict_proba, X[:1])
        yield BenchmarkCase(f"SDC, {title}, 1 sample", function, baselines, None, call_count=20)


def create_interface_cases(args):
    from skorch import NeuralNetClassifier

    model, X = load_pretrained_model(args, "resnet18"), load_photos(args, 100)
    softmax = uq.SoftmaxClassifier(uq.Backbone(model, device=args.device)).fit(X)
    skorch_classifier = NeuralNetClassifier(
        model, criterion=nn.CrossEntropyLoss, batch_size=8, device=args.device
    )
    baselines = {"skorch, batch 8": partial(skorch_classifier.initialize().predict_proba, X)}
    function = partial(softmax.predict_proba, X)
    yield BenchmarkCase("softmax, ResNet-18, 100 samples", function, baselines)

    def run_loader(loader):
        return run_batches(args, model, (x for x, *_ in loader))

    loader = DataLoader(TensorDataset(X), 32)
    baselines = {"plain": partial(run_loader, loader)}
    yield _create_sdc_case(args, "ResNet-18, loader", model, loader, baselines)

    directory = args.data / "photos"
    loader = DataLoader(ImageFolder(directory, create_eval_transform(model)), 32, num_workers=2)
    baselines = {"plain, batch 32, 2 workers": partial(run_loader, loader)}
    yield _create_sdc_case(args, "ResNet-18, directory of 650", model, directory, baselines)

    resnet20, X = load_cifar_resnet(args, 20).to(args.device), load_dataset(args, "cifar10")[0]
    baselines = create_plain_baselines(args, resnet20, X)
    yield _create_sdc_case(args, "CIFAR ResNet-20, 10,000 samples", resnet20, X, baselines)


def create_dropout_cases(args):
    from baal.bayesian.caching_utils import MCCachingModule
    from baal.bayesian.dropout import MCDropoutModule
    from torch_uncertainty.methods import mc_dropout

    model, X = load_pretrained_model(args, "resnet18"), load_photos(args, 100)
    trunk, last_layer = split_resnet(model)
    clf = uq.MCDropoutClassifier(uq.Backbone(model, device=args.device)).fit(X)
    head = mc_dropout(nn.Sequential(nn.Dropout(0.1), copy.deepcopy(last_layer)), 100).eval()
    dropout_model = copy.deepcopy(nn.Sequential(trunk, nn.Dropout(0.1), last_layer))
    baal_model = MCDropoutModule(MCCachingModule(dropout_model)).eval()

    def predict_torch_uncertainty(x):
        return head(trunk(x)).softmax(1).unflatten(0, (100, -1)).mean(0)

    def predict_baal(x):
        return torch.stack([baal_model(x).softmax(1) for _ in range(100)]).mean(0)

    baselines = {
        f"torch-uncertainty, manual split, batch {size}": partial(
            run_batches, args, predict_torch_uncertainty, X.split(size)
        )
        for size in (32, 8)
    }
    job = "MC dropout, ResNet-18"
    yield BenchmarkCase(f"{job}, 100 samples", partial(clf.predict_proba, X), baselines, 0.15)
    baselines = {"baal, caching": partial(run_batches, args, predict_baal, X[:8].split(4))}
    yield BenchmarkCase(f"{job}, 8 samples", partial(clf.predict_proba, X[:8]), baselines, 0.15)


def create_ensemble_cases(args):
    members = [load_pretrained_model(args, "resnet18") for _ in range(4)]
    for member in members:
        member.conv1.weight.data *= 1 + 0.05 * torch.randn_like(member.conv1.weight)
    yield from _create_member_cases(args, "four ResNet-18s", members, load_photos(args, 64))
    members = [load_cifar_resnet(args, depth).to(args.device) for depth in CIFAR_DEPTHS]
    X = load_dataset(args, "cifar10")[0][:512]
    yield from _create_member_cases(args, "four CIFAR ResNets", members, X)


def _create_member_cases(args, title, members, X):
    from torch_uncertainty.methods import deep_ensembles

    baseline_model = deep_ensembles(members, reset_model_parameters=False).eval()
    backbones = [uq.Backbone(member, device=args.device) for member in members]

    def predict_batch(x):
        return baseline_model(x).softmax(1).unflatten(0, (len(members), -1)).mean(0)

    def create_baseline(batch_size):
        return partial(run_batches, args, predict_batch, X.split(batch_size))

    baselines = {"torch-uncertainty, batch 32": create_baseline(32)}
    tuned = {f"torch-uncertainty, best#batch {n}": create_baseline(n) for n in (8, 16, 128)}
    ensemble, mca = (cls(backbones).fit(X) for cls in (uq.EnsembleClassifier, uq.MCAClassifier))
    yield BenchmarkCase(f"ensemble, {title}", partial(ensemble.predict_proba, X), baselines | tuned)
    yield BenchmarkCase(f"MCA, {title}", partial(mca.predict_proba, X), baselines, None)


def create_laplace_cases(args):
    resnet20, (X, y) = load_cifar_resnet(args, 20), load_dataset(args, "cifar10")
    yield _create_laplace_case(args, "CIFAR ResNet-20", resnet20, X[:2000], y[:2000])
    head, X = nn.Sequential(nn.Flatten(), nn.Linear(512, 100)), torch.randn(2000, 512).relu()
    # The default predictive distribution of laplace-torch takes minutes at 100 classes.
    options = {"pred_type": "nn", "link_approx": "mc"}
    yield _create_laplace_case(args, "features, 512 × 100", head, X, y[:2000], **options)


def _create_laplace_case(args, title, model, X, y, **options):
    from laplace import Laplace

    clf = uq.LaplaceClassifier(uq.Backbone(model.to(args.device), device=args.device))

    def run_baseline():
        baseline = Laplace(model, "classification")
        baseline.fit(DataLoader(TensorDataset(X[::2], torch.as_tensor(y[::2])), 128))
        baseline.optimize_prior_precision()
        return torch.cat([baseline(x.to(args.device), **options) for x in X[1::2].split(128)])

    return BenchmarkCase(
        f"Laplace, {title}, {len(X):,} samples",
        lambda: clf.fit(X[::2]).predict_proba(X[1::2]),
        {"laplace-torch, sampled" if options else "laplace-torch": run_baseline},
        None,
    )


def create_search_cases(args):
    model, X = load_pretrained_model(args, "resnet18"), load_photos(args, 650)
    y = uq.as_xy(args.data / "photos")[1]
    clf, grid = uq.SDCClassifier(uq.Backbone(model, device=args.device)), {"rho": [2, 5, 10, 20]}
    search = GridSearchCV(clf, grid, scoring=uq.metrics.neg_aurc_scorer, cv=3, error_score="raise")
    baselines = create_plain_baselines(args, model, X, tunes_batch_size=False)
    job = "grid search, 4 ρ × 3 folds, ResNet-18, 650 samples"
    yield BenchmarkCase(job, partial(search.fit, X, y), baselines, None)


GROUPS = {
    "trunks": create_trunk_cases,
    "interfaces": create_interface_cases,
    "dropout": create_dropout_cases,
    "ensembles": create_ensemble_cases,
    "laplace": create_laplace_cases,
    "search": create_search_cases,
}
