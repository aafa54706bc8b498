"""
Distribution shift: detect, quantify, relabel, recalibrate
==========================================================

A scanner starts to blur its images. The monitor raises an alarm and estimates the accuracy without
labels, and new labels restore the error bound.
"""

import numpy as np
from scipy.ndimage import uniform_filter1d
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

import posthoc_uq as uq

X, y = shuffle(*load_digits(return_X_y=True), random_state=0)
clf = uq.AutoUQClassifier(None, max_error=0.05, calibration_size=0.5).fit(X[:700], y[:700])

X_shifted = uniform_filter1d(X[900:].reshape(-1, 8, 8), 4, axis=2).reshape(-1, 64)
y_shifted = y[900:]

# %%
# Detect: the blur starts after 200 samples.
stream = np.concatenate([X[700:900], X_shifted[:600]])
results = [clf.monitor_.update(batch) for batch in np.split(stream, 32)]
uq.DriftDisplay.from_results(results, false_alarm_rate=clf.false_alarm_rate)

# %%
# Quantify. The estimate has no guarantee; the true accuracy is known only in this example.
result = clf.monitor_.evaluate(X_shifted)
print(f"Drift type: {result.drift_type}; estimated accuracy: {result.estimated_accuracy:.0%}")
print(f"True accuracy: {clf.score(X_shifted, y_shifted):.0%}")

# %%
# Relabel. The calibration samples must be drawn at random. ``select_samples`` prefers uncertain
# samples, so its result may train a head, but must never set a threshold.
order = np.random.default_rng(0).permutation(600)
calibration, pool = order[:250], order[250:]
train = pool[uq.select_samples(clf, X_shifted[pool], 250)]

# %%
# Recalibrate, and test on blurred images that were not labeled.
clf.fit(
    X_shifted[train], y_shifted[train], X_cal=X_shifted[calibration], y_cal=y_shifted[calibration]
)
X_test, y_test = X_shifted[600:], y_shifted[600:]
table = clf.assess(X_test)
is_accepted = table["accept"].to_numpy()
error_rate = np.mean(table["label"][is_accepted] != y_test[is_accepted])
print(f"Acceptance rate: {is_accepted.mean():.0%}; error rate when accepted: {error_rate:.1%}")
print(f"Drift from the new reference: {clf.monitor_.evaluate(X_test).is_drift}")
