"""The OOD detectors of pytorch-ood, adapted to fit on features and to score features."""

from pytorch_ood import detector
from torch import nn


def create_baseline_fitters(last_layer, neighbor_count):
    """Return functions ``fit(features, y)``, each of which returns a function that scores features.

    The keys are posthoc-uq's method names, where it has the same score.
    """
    parameters, identity = (last_layer.weight, last_layer.bias), nn.Identity()
    subspace_dimension = min(1000, last_layer.in_features // 2)

    def adapt_logits(baseline):
        return lambda X_train, y: lambda X: baseline.predict_logits(last_layer(X))

    def adapt_features(baseline):
        return lambda X_train, y: baseline.fit_features(X_train, y).predict_features

    def adapt_feature_maps(baseline, needs_fit):
        def fit(X_train, y):
            fitted = baseline.fit_feature_maps(X_train, y) if needs_fit else baseline
            return lambda X: fitted.predict_feature_maps(X[:, :, None, None])

        return fit

    def compute_logits(feature_maps):
        return last_layer(feature_maps.flatten(1))

    return {
        "msp": adapt_logits(detector.MaxSoftmax(None)),
        "max_logit": adapt_logits(detector.MaxLogit(None)),
        "energy": adapt_logits(detector.EnergyBased(None)),
        "gen": adapt_logits(detector.GEN(None, M=min(100, last_layer.out_features))),
        "mahalanobis": adapt_features(detector.Mahalanobis(None)),
        "relative_mahalanobis": adapt_features(detector.RMD(None)),
        "knn": adapt_features(detector.KNN(None, k=neighbor_count)),
        "vim": adapt_features(detector.ViM(None, subspace_dimension, *parameters)),
        "fdbd": adapt_features(detector.fDBD(identity, last_layer)),
        "react": adapt_feature_maps(detector.ReAct(identity, compute_logits), needs_fit=True),
        "scale": adapt_feature_maps(
            detector.SCALE(identity, compute_logits, 0.85), needs_fit=False
        ),
        "entropy": adapt_logits(detector.Entropy(None)),
        "knn, default k": adapt_features(detector.KNN(None)),
        "ash": adapt_feature_maps(detector.ASH(identity, compute_logits), needs_fit=False),
        "dice": adapt_features(detector.DICE(None, *parameters, 0.7)),
        "she": adapt_features(detector.SHE(identity, last_layer)),
        "nnguide": adapt_features(detector.NNGuide(identity, last_layer)),
        "nci": adapt_features(detector.NCI(identity, last_layer)),
        "gmm": adapt_features(detector.GMM(None)),
    }
