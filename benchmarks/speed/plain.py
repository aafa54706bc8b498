"""The models of the speed benchmark, and the plain eager loop that is their baseline."""

import functools

import timm
import torch
from torch import nn


def load_pretrained_model(args, name):
    """Return a pretrained timm model on `args.device`."""
    return timm.create_model(name, pretrained=True).eval().to(args.device)


def create_eval_transform(model):
    """Return timm's evaluation transform for `model`."""
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def split_resnet(model):
    """Return a timm ResNet's trunk and its last layer."""
    return nn.Sequential(*list(model.children())[:-1]), model.fc


@torch.inference_mode()
def run_batches(args, function, batches):
    """Return the concatenated outputs of `function` on each batch, on `args.device`."""
    return torch.cat([function(batch.to(args.device)) for batch in batches])


def predict_proba(args, model, X, batch_size):
    """Return the softmax of `model` on `X`."""
    return run_batches(args, lambda x: model(x).softmax(1), X.split(batch_size))


def create_plain_baselines(args, model, X, tunes_batch_size=True):
    """Return the plain model as a baseline, at batch size 32 and at the best of several sizes."""
    batch_sizes = {"plain, batch 32": 32}
    if tunes_batch_size:
        sizes = (4, 8, 16, 128) if args.device == "cpu" else (64, 128, 256)
        batch_sizes |= {f"plain, best#batch {size}": size for size in sizes}
    return {
        name: functools.partial(predict_proba, args, model, X, size)
        for name, size in batch_sizes.items()
    }
