"""
MC dropout with a torchvision model
===================================

A weights enum includes its preprocessing, so ``SDCClassifier(ResNet18_Weights.DEFAULT)`` needs no
other argument. A model instance does not record its weights' name, so it needs ``preprocess``. This
one loads timm's weights, which are compatible with torchvision's ResNet.
"""

import timm
from sklearn.datasets import load_sample_images
from torchvision.models import ResNet18_Weights, resnet18

import posthoc_uq as uq

model = resnet18()
model.load_state_dict(timm.create_model("resnet18", pretrained=True).state_dict())
preprocess = ResNet18_Weights.DEFAULT.transforms()
class_names = timm.data.ImageNetInfo().label_names()

photos = load_sample_images().images
backbone = uq.Backbone(model, preprocess=preprocess, classes=class_names)
clf = uq.MCDropoutClassifier(backbone).fit(photos)
uq.ImageGridDisplay.from_estimator(clf, photos, measure="mutual_information")
