"""
Transfer learning with probability calibration
==============================================

These labels are not ImageNet classes, so a linear probe is trained on the features. The wrapper
holds out samples to calibrate it. With a custom network, pass samples that it was not trained on.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import posthoc_uq as uq

digits = load_digits()
images = (digits.images * 15).astype(np.uint8)
X, X_test, y, y_test = train_test_split(images, digits.target, test_size=0.5, random_state=0)
preprocess = {"input_size": (3, 64, 64), "mean": 0.45, "std": 0.225}
backbone = uq.Backbone("resnet18", preprocess=preprocess)
y, y_test = (np.where(labels % 2, "odd", "even") for labels in (y, y_test))

clf = uq.CalibratedClassifier(uq.SoftmaxClassifier(backbone)).fit(X, y)
print(clf.head_origin_, clf.classes_, f"{clf.score(X_test, y_test):.1%}")
uq.ReliabilityDisplay.from_estimator(clf, X_test, y_test, n_bins=10)
