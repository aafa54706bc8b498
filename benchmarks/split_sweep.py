"""Split one architecture of each timm and torchvision family, and verify each split."""

import argparse
import re

import numpy as np
import pandas as pd
import timm
import torch
from torchvision import models

import posthoc_uq as uq
from benchmarks.tables import suppress_warnings

MAX_PARAMETER_COUNT = 140e6
SMALL_MODEL_PATTERN = re.compile("tiny|small|nano|xxs|b0|_s$|_t$|18")


def iterate_architectures():
    """Yield the name and the factory function of one small model of each family."""
    families = [(timm.list_models(module=m), timm.create_model) for m in timm.list_modules()]
    names_by_prefix = {}
    for name in models.list_models(models):
        names_by_prefix.setdefault(re.match("[a-z]+", name)[0], []).append(name)
    families += [(names, models.get_model) for names in names_by_prefix.values()]
    for names, create_model in families:
        names = [name for name in names if not name.startswith("test_")]
        for name in (list(filter(SMALL_MODEL_PATTERN.search, names)) or names)[:1]:
            yield name, create_model


def verify_split(name, create_model):
    """Return the status of one architecture's split into trunk and head."""
    model = create_model(name).eval()
    if sum(parameter.numel() for parameter in model.parameters()) > MAX_PARAMETER_COUNT:
        return "too large"
    size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    x = torch.randn(3, *((3, 299, 299) if name == "inception_v3" else size))
    with torch.no_grad():
        for parameter in model.parameters():  # Many heads and residual branches start at zero.
            parameter += 0.01 * torch.randn_like(parameter)
        logits = model(x)
    if logits.ndim != 2 or getattr(model, "num_classes", 1) == 0:
        return "no classifier"
    try:
        clf = uq.SoftmaxClassifier(uq.Backbone(model, cache=False)).fit(x[:1])
    except ValueError as error:
        return f"rejected: {error}"
    difference = np.abs(clf.predict_log_proba(x) - logits.double().log_softmax(1).numpy()).max()
    is_close = difference <= 1e-3 * logits.abs().max()
    return "split" if is_close else f"MISMATCH: the log probabilities differ by {difference}"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    suppress_warnings()
    torch.manual_seed(0)
    statuses = []
    for name, create_model in iterate_architectures():
        status = verify_split(name, create_model)
        statuses.append(status.split(":")[0])
        print(f"{create_model.__module__.split('.')[0]:12}{name:45}{status[:70]}", flush=True)
    print(pd.Series(statuses).value_counts().to_string())


if __name__ == "__main__":
    main()
