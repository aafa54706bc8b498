"""Test-time augmentation: the views of a preprocessed batch, and the mean of their features."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from posthoc_uq._utils.exceptions import InvalidParameterError
from posthoc_uq._utils.linalg import are_tensors_close
from posthoc_uq.features.feature_batch import FeatureBatch
from posthoc_uq.features.feature_spec import ORIGINAL_VIEWS, FeatureRequest, FeatureSpec, View

type TTALike = str | Sequence[Callable[[Tensor], Tensor]] | None


def resolve_views(tta: TTALike) -> tuple[View, ...]:
    """Return the views that the `tta` parameter names, the original first."""
    if tta is None:
        return ORIGINAL_VIEWS
    if isinstance(tta, str) and tta == "flip":
        return (*ORIGINAL_VIEWS, "flip")
    if isinstance(tta, list | tuple) and tta and all(map(callable, tta)):
        return (*ORIGINAL_VIEWS, *tta)
    raise InvalidParameterError(
        f"tta must be None, 'flip' or a list of callables; got {tta!r}.", parameters=["tta"]
    )


def apply_view(view: View, x: Tensor) -> Tensor:
    """Return a view of the preprocessed batch `x`, without modifying `x`."""
    if isinstance(view, str):
        return x.flip(-1) if view == "flip" else x
    return view(x.clone())


def check_views(views: Sequence[View], example: Tensor) -> None:
    """Raise unless each view maps a batch of images deterministically, sample by sample."""
    if example.ndim != 4:
        raise InvalidParameterError(
            f"tta needs samples of shape (C, H, W); got {tuple(example.shape[1:])}.",
            parameters=["tta"],
        )
    noise = torch.randn(2, *example.shape[1:], generator=torch.Generator().manual_seed(0))
    x = noise.to(example.device, example.dtype)
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
        for view in [view for view in views if callable(view)]:
            expected = apply_view(view, x)
            is_valid = isinstance(expected, Tensor) and expected.shape[:2] == x.shape[:2]
            # A random flip repeats its result by chance, so one repetition is not enough.
            repeats = (apply_view(view, x[1:]) for _ in range(20))
            if not (is_valid and all(are_tensors_close(r, expected[1:], 1e-4) for r in repeats)):
                raise InvalidParameterError(
                    f"Each function of tta must map a batch (N, C, H, W) to such a batch, without "
                    f"randomness or dependence between samples; {view!r} does not.",
                    parameters=["tta"],
                )


def _split_views(spec: FeatureSpec) -> list[FeatureSpec]:
    if len(spec.views) == 1:
        return [spec]
    return [dataclasses.replace(spec, views=(view,)) for view in spec.views]


def expand_views(requests: Sequence[FeatureRequest]) -> list[FeatureRequest]:
    """Return one request per view; only the original view gives layer statistics."""
    return [
        request
        if spec is request.spec
        else dataclasses.replace(
            request, spec=spec, with_statistics=request.with_statistics and i == 0
        )
        for request in requests
        for i, spec in enumerate(_split_views(request.spec))
    ]


def average_views(batch: FeatureBatch, requests: Sequence[FeatureRequest]) -> None:
    """Replace the features of the single views in `batch` by those of `requests`."""
    features, statistics = {}, {}
    for request in requests:
        specs = _split_views(request.spec)
        views = [batch.features[spec] for spec in specs]
        features[request.spec] = views[0] if len(views) == 1 else torch.stack(views).mean(0)
        if request.with_statistics:
            statistics[request.spec] = batch.layer_statistics[specs[0]]
    batch.features, batch.layer_statistics = features, statistics
