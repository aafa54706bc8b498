"""
Multi-label prediction sets
===========================

Each image shows two digits, so it has one or two of ten labels. A new head is trained on a
pretrained ResNet. Conformal risk control adds labels until the sets have 90 % of the true ones.
"""

import numpy as np
from sklearn.datasets import load_digits

import posthoc_uq as uq

digits, rng = load_digits(), np.random.default_rng(0)
pairs = rng.permutation(len(digits.target) - 1).reshape(-1, 2)
images = (15 * np.concatenate([digits.images[side] for side in pairs.T], axis=2)).astype(np.uint8)
labels = np.eye(10, dtype=int)[digits.target[pairs]].max(axis=1)
X, y, X_test, y_test = images[:650], labels[:650], images[650:], labels[650:]

preprocess = {"input_size": (3, 48, 96), "mean": 0.45, "std": 0.225}
sdc = uq.SDCClassifier(uq.Backbone("resnet18", preprocess=preprocess))
clf = uq.ConformalClassifier(sdc, coverage=0.9).fit(X, y)

for name, sets in (("Predictions", clf.predict(X_test)), ("Sets", clf.predict_set(X_test))):
    recall = ((sets * y_test).sum(axis=1) / y_test.sum(axis=1)).mean()
    print(f"{name}: {recall:.0%} of the true labels, {sets.sum(axis=1).mean():.1f} per image")
print(clf.assess(X_test[:5]))
uq.ReliabilityDisplay.from_estimator(clf, X_test, y_test)
