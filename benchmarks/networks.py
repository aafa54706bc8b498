"""The networks of the benchmarks: LeNet-5, the CIFAR-10 ResNets, and any timm architecture."""

from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

CIFAR_DEPTHS = (20, 32, 44, 56)
LENET_WIDTH_MULTIPLIERS = {"lenet": 1.0, "lenet-small": 0.5, "lenet-wide": 2.0}


class LeNet(nn.Module):
    """LeNet-5 with ReLU and max pooling, for 28 x 28 grayscale or 32 x 32 RGB images."""

    def __init__(self, channel_count=1, class_count=10, width_multiplier=1.0):
        super().__init__()
        sizes = [round(size * width_multiplier) for size in (6, 16, 120, 84)]
        self.conv1 = nn.Conv2d(channel_count, sizes[0], 5, padding=2 if channel_count == 1 else 0)
        self.conv2 = nn.Conv2d(sizes[0], sizes[1], 5)
        self.fc1 = nn.Linear(sizes[1] * 25, sizes[2])
        self.fc2 = nn.Linear(sizes[2], sizes[3])
        self.fc3 = nn.Linear(sizes[3], class_count)

    def forward(self, x):
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.conv2(x), 2)).flatten(1)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.padding, stride = (out_channels - in_channels) // 2, out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x):
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return F.relu(residual + x)


class CifarResNet(nn.Module):
    """The ResNet of He et al. (2016), section 4.2, with parameter-free shortcuts."""

    def __init__(self, depth):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        for stage, (in_channels, channels) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
            blocks = [_ResidualBlock(channels, channels) for _ in range((depth - 2) // 6 - 1)]
            blocks.insert(0, _ResidualBlock(in_channels, channels))
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = F.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def load_cifar_resnet(args, depth):
    """Return one of Yerlan Idelbayev's pretrained CIFAR-10 ResNets."""
    model = CifarResNet(depth)
    model.load_state_dict(load_file(args.data / "cifar10_resnets" / f"resnet{depth}.safetensors"))
    return model.eval()


def create_network(architecture, channel_count, class_count):
    """Return an untrained network: "lenet", "lenet-small", "lenet-wide" or a timm name."""
    if architecture in LENET_WIDTH_MULTIPLIERS:
        return LeNet(channel_count, class_count, LENET_WIDTH_MULTIPLIERS[architecture])
    import timm

    model = timm.create_model(architecture, in_chans=channel_count, num_classes=class_count)
    # A total stride of 32, as in VGG and DenseNet, needs an input of at least 32 x 32.
    return nn.Sequential(nn.ZeroPad2d(2 if channel_count == 1 else 0), model)
