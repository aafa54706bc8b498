"""
Selective prediction with OOD detection
=======================================

``AutoUQClassifier`` accepts a sample if it is in-distribution and its confidence is high enough to
keep the error rate within ``max_error``. The guarantee needs samples that the *network* was not
trained on.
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

clf = uq.AutoUQClassifier(backbone, max_error=0.05).fit(X, y)
table = clf.assess(X_test)
is_accepted = table["accept"].to_numpy()
error_rate = np.mean(table["label"][is_accepted] != y_test[is_accepted])
print(f"Acceptance rate: {is_accepted.mean():.0%}; error rate when accepted: {error_rate:.1%}")

# %%
# The rejected samples are referred for manual review.
uq.ImageGridDisplay.from_estimator(clf, X_test[~is_accepted], y_test[~is_accepted])
