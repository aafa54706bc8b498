"""The networks of the quality benchmarks, each with held-out data and OOD datasets."""

from dataclasses import dataclass

import numpy as np
import timm
import torch
from sklearn.base import clone

import posthoc_uq as uq
from benchmarks import datasets, networks
from benchmarks.training import load_or_train_network

# The near-OOD and the far-OOD datasets of each in-distribution dataset.
OOD_DATASETS = {
    "cifar10": (["tinyimagenet", "cifar100"], ["svhn", "mnist", "gtsrb"]),
    "mnist": (["fashion"], ["svhn", "cifar100"]),
    "fashion": (["mnist"], ["svhn", "cifar100"]),
}
CIFAR_DEPTHS_BY_NAME = {f"resnet{depth}": depth for depth in networks.CIFAR_DEPTHS}
IMAGENET_CASE_NAMES = ["resnet18", "resnet50", "vit_tiny_patch16_224"]
CASE_NAMES = [*CIFAR_DEPTHS_BY_NAME, "lenet-mnist", "lenet-fashion", *IMAGENET_CASE_NAMES]


@dataclass
class QualityCase:
    """A network, held-out samples, and OOD samples by dataset; images are tensors or paths."""

    backbone: uq.Backbone
    X: torch.Tensor | np.ndarray
    y: np.ndarray
    near_ood: dict
    far_ood: dict

    def compute_logits(self):
        """Return the logits of `X`."""
        extract_features, last_layer = split_last_layer(self.backbone, self.X)
        return last_layer(extract_features(self.X)).numpy()


def split_last_layer(model, X):
    """Return a function from inputs like `X` to penultimate features, and the last layer."""
    backbone = clone(model) if isinstance(model, uq.Backbone) else uq.Backbone(model)
    backbone.set_params(head_layers=1, head="pretrained")
    backbone = uq.SoftmaxClassifier(backbone).fit(X[:1]).backbone_
    return lambda X: torch.from_numpy(backbone.transform(X)), backbone.head_[0].cpu()


def split_indices(sample_count, seed=0):
    """Return two random halves: the fit indices and the test indices."""
    return np.split(np.random.default_rng(seed).permutation(sample_count), 2)


def load_case(args, name):
    """Return the case of one of `CASE_NAMES`, or of any timm ImageNet model."""
    if name in CIFAR_DEPTHS_BY_NAME:
        dataset, model = "cifar10", networks.load_cifar_resnet(args, CIFAR_DEPTHS_BY_NAME[name])
    elif name.startswith("lenet-"):
        dataset = name.removeprefix("lenet-")
        model = load_or_train_network(args, dataset, 0)
    else:
        return _load_imagenet_case(args, name)
    near_ood, far_ood = (
        {ood: datasets.load_dataset(args, ood, preprocess_as=dataset)[0][:2000] for ood in names}
        for names in OOD_DATASETS[dataset]
    )
    backbone = uq.Backbone(model, cache=args.cache)
    return QualityCase(backbone, *datasets.load_dataset(args, dataset), near_ood, far_ood)


def _load_imagenet_case(args, name):
    paths, wordnet_ids = uq.as_xy(args.data / "imagenet_val")
    y = np.searchsorted(timm.data.ImageNetInfo().label_names(), wordnet_ids)
    near_ood, far_ood = ({ood: uq.as_xy(args.data / ood)[0]} for ood in ("flowers", "textures"))
    return QualityCase(uq.Backbone(name, cache=args.cache), paths, y, near_ood, far_ood)


def create_case_parser(description):
    """Return the data parser with the additional options --cases and --cache."""
    parser = datasets.create_data_parser(description)
    parser.add_argument("--cases", nargs="+", default=CASE_NAMES, help="(default: %(default)s)")
    datasets.add_cache_argument(parser, "features")
    return parser
