"""
Feature extraction in a scikit-learn pipeline
=============================================

A ``Backbone`` is a transformer from images to features. ``Pipeline`` does not forward
``predict_uncertainty`` to its last step, so call the function of that name.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import posthoc_uq as uq

digits = load_digits()
images = (digits.images * 15).astype(np.uint8)
X, X_test, y, y_test = train_test_split(images, digits.target, test_size=0.5, random_state=0)
preprocess = {"input_size": (3, 64, 64), "mean": 0.45, "std": 0.225}
backbone = uq.Backbone("resnet18", preprocess=preprocess)

pipeline = make_pipeline(backbone, PCA(64, random_state=0), uq.LaplaceClassifier()).fit(X, y)
print(f"Accuracy: {pipeline.score(X_test, y_test):.1%}")
uncertainty = uq.predict_uncertainty(pipeline, X_test, "mutual_information")
uq.UncertaintyHistogramDisplay.from_predictions(y_test, pipeline.predict(X_test), uncertainty)
