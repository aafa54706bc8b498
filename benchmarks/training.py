"""Train a benchmark network once, and cache its weights."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import posthoc_uq as uq
from benchmarks import datasets, networks

# Each paper's optimizer factory and batch size.
TRAINING_CONFIGS = {
    "sdc": (lambda parameters: torch.optim.Adam(parameters, 7.5e-4), 256),
    "mca": (lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.9), 128),
}
DEFAULT_EPOCHS = {"mnist": 6, "fashion": 8, "gtsrb": 40, "cifar10": 100}


def load_or_train_network(
    args, dataset, seed, *, architecture="lenet", epochs=None, config="mca", rho=None, subset=None
):
    """Return a trained network.

    With `rho`, its linear layers are trained with DropConnect. `subset` is a pair of a name, which
    becomes part of the cache key, and the indices of the training samples to use.
    """
    epochs = epochs or DEFAULT_EPOCHS[dataset]
    torch.manual_seed(seed)
    channel_count = 1 if dataset in datasets.GRAYSCALE_DATASETS else 3
    model = networks.create_network(architecture, channel_count, 43 if dataset == "gtsrb" else 10)
    if rho:
        _replace_linear_layers(model, rho)
    subset_name, indices = subset or (None, slice(None))
    prefix = f"{dataset}_{subset_name}" if subset else dataset
    path = args.networks / f"{prefix}-{architecture}-{config}-{epochs}-{rho}-{seed}.safetensors"
    if not path.exists():
        X, y = datasets.load_dataset(args, dataset, "train")
        _train_network(model, X[indices], y[indices], epochs, config)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous() for key, value in model.state_dict().items()}, path)
    model.load_state_dict(load_file(path))
    return model.eval()


def _replace_linear_layers(model, rho):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            replacement = uq.DropConnectLinear(layer.in_features, layer.out_features, rho=rho)
            model.set_submodule(name, replacement)


def _train_network(model, X, y, epochs, config):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device, memory_format=torch.channels_last).train()
    X, y = X.to(device), torch.as_tensor(y, device=device)
    create_optimizer, batch_size = TRAINING_CONFIGS[config]
    optimizer = create_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for indices in torch.randperm(len(X)).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(model(X[indices]), y[indices]).backward()
            optimizer.step()
        scheduler.step()
    model.to("cpu", memory_format=torch.contiguous_format)
