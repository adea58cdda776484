"""Networks as users write them."""

from torch import nn
from torch.nn import functional


class Net(nn.Module):
    """With the `view` of PyTorch's tutorials, and a head for another number of classes."""

    def __init__(self, in_channels, width=4, quirk=None):
        super().__init__()
        self.out = nn.Linear(32, 1000, bias=quirk != "no bias")
        self.conv = nn.Conv2d(in_channels, width, 5).requires_grad_(quirk != "frozen")
        self.hidden = nn.Linear(width * 100, 32)
        self.alias = self.conv if quirk == "shared" else None
        self.quirk = quirk

    def forward(self, images):
        maps = functional.max_pool2d(self.conv(images).relu(), 2)
        scores = self.out(self.hidden(maps.view(len(maps), -1)).relu())
        if self.quirk == "in place":
            return scores.relu_()
        return scores.log_softmax(dim=1) if self.quirk == "softmax" else scores


def lazy(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(num_classes))


def with_dropout(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.Dropout(), nn.Linear(8, num_classes))
