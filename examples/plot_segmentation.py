"""
Uncertainty maps for segmentation
=================================

A small network learns to segment noisy color regions. SDC's entropy is high at their boundaries and
in noisy images, and selective prediction accepts the images that it can certify.
"""

import torch
from torch import nn
from torch.nn import functional as F

import posthoc_uq as uq

torch.manual_seed(0)
masks = F.interpolate(torch.randn(700, 3, 3, 3), (32, 32), mode="bicubic").argmax(1)
noise = 2.5 * torch.rand(700, 1, 1, 1) * torch.randn(700, 3, 32, 32)
images = F.one_hot(masks).permute(0, 3, 1, 2) + noise

model = nn.Sequential(
    *(nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU()),
    *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()),
    nn.Conv2d(16, 3, 1),
    nn.Upsample(scale_factor=2, mode="bilinear"),
)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for indices in torch.randint(200, (150, 16)):
    optimizer.zero_grad()
    F.cross_entropy(model(images[indices]), masks[indices]).backward()
    optimizer.step()

sdc = uq.SDCClassifier(uq.Backbone(model, classes=["red", "green", "blue"]))
clf = uq.SelectiveClassifier(sdc, max_error=0.08).fit(images[200:500], masks[200:500])
X_test, y_test = images[500:], masks[500:]
is_accepted = clf.accept(X_test)
print(f"Pixel accuracy: {clf.score(X_test, y_test):.1%}")
print(f"Accepted: {is_accepted.mean():.0%}")
print(f"Their pixel accuracy: {clf.score(X_test[is_accepted], y_test[is_accepted]):.1%}")
uq.SegmentationDisplay.from_estimator(clf, X_test, n_images=3)
