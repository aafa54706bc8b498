"""
Active learning with uncertainty sampling
=========================================

Start with 40 labeled samples, and label 30 more per round: the least confident ones, or random
ones. Refitting is fast, because the features are cached.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import posthoc_uq as uq

digits = load_digits()
images = (digits.images * 15).astype(np.uint8)
X, X_test, y, y_test = train_test_split(images, digits.target, test_size=0.5, random_state=0)
preprocess = {"input_size": (3, 64, 64), "mean": 0.45, "std": 0.225}
backbone = uq.Backbone("resnet18", preprocess=preprocess)
rng = np.random.default_rng(0)

for strategy in ("least confidence", "random"):
    is_labeled, accuracies = np.arange(len(X)) < 40, {}
    for _ in range(7):
        clf = uq.SoftmaxClassifier(backbone).fit(X[is_labeled], y[is_labeled])
        accuracies[is_labeled.sum()] = clf.score(X_test, y_test)
        uncertainty = clf.predict_uncertainty(X, "least_confidence")
        priority = rng.random(len(X)) if strategy == "random" else uncertainty
        is_labeled[np.argsort(np.where(is_labeled, -1, priority))[-30:]] = True
    plt.plot(accuracies.keys(), accuracies.values(), "o-", label=strategy)

plt.gca().set(xlabel="Labeled samples", ylabel="Accuracy")
plt.legend()
