"""
Hyperparameter tuning: grid search over ρ
=========================================

SDC is a scikit-learn estimator, so ``GridSearchCV`` tunes it. Features are cached per sample: the
twelve fits pass each image through the trunk once.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split

import posthoc_uq as uq
from posthoc_uq.metrics import neg_aurc_scorer

digits = load_digits()
images = (digits.images * 15).astype(np.uint8)
X, X_test, y, y_test = train_test_split(images, digits.target, test_size=0.5, random_state=0)
preprocess = {"input_size": (3, 64, 64), "mean": 0.45, "std": 0.225}
backbone = uq.Backbone("resnet18", preprocess=preprocess)

grid = {"rho": [2, 5, 10, 20]}
search = GridSearchCV(uq.SDCClassifier(backbone), grid, scoring=neg_aurc_scorer, cv=3).fit(X, y)
print(search.best_params_, -search.cv_results_["mean_test_score"])

# %%
# The score is the negated area under this risk-coverage curve (AURC). A lower AURC is better.
uq.RiskCoverageDisplay.from_estimator(search, X_test, y_test)
