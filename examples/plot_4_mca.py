"""
Heterogeneous ensembles with MCA
================================

A ResNet has 512 features and a MobileNet 576, so they cannot be averaged directly. ``align=True``
fits maps between the two feature spaces. A large residual indicates an out-of-distribution input.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import posthoc_uq as uq

digits = load_digits()
images = (digits.images * 15).astype(np.uint8)
X, X_test, y, y_test = train_test_split(images, digits.target, test_size=0.5, random_state=0)
preprocess = {"input_size": (3, 64, 64), "mean": 0.45, "std": 0.225}
model_names = ["resnet18", "mobilenetv3_small_100"]
members = [uq.Backbone(name, preprocess=preprocess) for name in model_names]

clf = uq.MCAClassifier(members, align=True).fit(X, y)
print(f"Accuracy: {clf.score(X_test, y_test):.1%}")
X_inverted = 255 - X_test[:200]
uq.UncertaintyHistogramDisplay.from_estimator(
    clf, X_test, y_test, X_out=X_inverted, measure="feature_disagreement"
)
