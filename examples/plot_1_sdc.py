"""
Uncertainty quantification with SDC
===================================

A pretrained ResNet-18 classifies two photos and an image of uniform noise. ``epochs=0`` skips
fine-tuning, so no labels are needed.
"""

import numpy as np
from sklearn.datasets import load_sample_images

import posthoc_uq as uq

noise = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
images = [*load_sample_images().images, noise]
clf = uq.SDCClassifier("resnet18", epochs=0).fit(images)
print(clf.assess(images))
uq.ImageGridDisplay.from_estimator(clf, images)
