"""SDC on the CPU, against ONNX Runtime on the plain model."""

import functools

import numpy as np
import timm
import torch
from torch import nn

import posthoc_uq as uq
from benchmarks.speed.harness import BenchmarkCase, select_batch_size
from benchmarks.speed.images import load_photos

MODELS = {"ResNet-18": "resnet18", "ViT-tiny": "vit_tiny_patch16_224"}
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
TUNING_IMAGE_COUNT = 64


def create_onnx_predictor(model, X):
    """Return ``predict(X, batch_size)``: the softmax of `model`, on torch's number of threads."""
    import onnxruntime

    program = torch.onnx.export(
        nn.Sequential(model, nn.Softmax(1)).eval(),
        (X[:2],),
        input_names=["input"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def predict(X, batch_size):
        batches = X.split(batch_size)
        return np.concatenate([session.run(None, {"input": x.numpy()})[0] for x in batches])

    with torch.inference_mode():
        np.testing.assert_allclose(predict(X[:3], 3), model(X[:3]).softmax(1), atol=1e-3)
    return predict


def create_onnx_runtime_cases(args):
    X = load_photos(args, args.images)
    for title, name in MODELS.items():
        model = timm.create_model(name, pretrained=True).eval()
        predict = create_onnx_predictor(model, X)
        size = select_batch_size(predict, X[:TUNING_IMAGE_COUNT], BATCH_SIZES)
        clf = uq.SDCClassifier(uq.Backbone(model, device="cpu"), epochs=0).fit(X[:1])
        yield BenchmarkCase(
            f"SDC, {title}, {len(X):,} samples",
            functools.partial(clf.predict_proba, X),
            {f"ONNX Runtime, best, batch {size}": functools.partial(predict, X, size)},
            None,
        )


GROUPS = {"onnx_runtime": create_onnx_runtime_cases}
