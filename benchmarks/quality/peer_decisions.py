"""Other libraries' probability calibration and conformal prediction sets, on logits."""

import sys
from unittest import mock

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import BinaryClassificationController
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

# probmetrics imports optimizers that need TorchScript, which torch 2.16 lacks, and Numba, which has
# no build for NumPy 2.6. Its temperature scaling uses none of them, so both are stubbed.
_numba_stub = mock.Mock()
sys.modules.setdefault("numba", _numba_stub)
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    from probmetrics.calibrators import get_calibrator
    from probmetrics.distributions import CategoricalLogits
if sys.modules["numba"] is _numba_stub:
    del sys.modules["numba"]


class LogitsClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose X is its logits."""

    def fit(self, X, y=None):
        self.classes_ = np.arange(X.shape[1])
        return self

    def decision_function(self, X):
        return X

    def predict_proba(self, X):
        return softmax(X, axis=1)

    def predict(self, X):
        return X.argmax(1)


def fit_scikit_learn_temperature(logits, y):
    """Return a function from logits to calibrated probabilities."""
    single_fold = [(np.arange(len(y)),) * 2]
    frozen = FrozenEstimator(LogitsClassifier().fit(logits))
    calibrated = CalibratedClassifierCV(frozen, method="temperature", cv=single_fold)
    return calibrated.fit(logits, y).predict_proba


def fit_probmetrics_calibrator(logits, y, method="temp-scaling"):
    """Return a function from logits to calibrated probabilities."""
    calibrator = get_calibrator(method)
    calibrator.fit_torch(CategoricalLogits(torch.from_numpy(logits)), torch.from_numpy(y))

    def predict_proba(X):
        return calibrator.predict_proba_torch(CategoricalLogits(torch.from_numpy(X))).get_probs()

    return predict_proba


def fit_mapie_sets(logits, y, conformity):
    """Return a function from logits to prediction sets with 90 % coverage."""
    clf = SplitConformalClassifier(LogitsClassifier().fit(logits), 0.9, conformity, random_state=0)
    clf.conformalize(logits, y)
    return lambda X: clf.predict_set(X)[1][..., 0]


def fit_mapie_risk_control(confidence, is_correct, max_error):
    """Return a function from confidences to acceptance, by a bound on the precision."""
    controller = BinaryClassificationController(
        lambda x: np.column_stack([1 - x, x]), "precision", 1 - max_error
    )
    controller.calibrate(confidence, is_correct.astype(int))
    if controller.best_predict_param is None:
        return lambda x: np.zeros(len(x), bool)
    return lambda x: controller.predict(x).astype(bool)
