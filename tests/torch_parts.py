"""PyTorch encoders, importable by name."""

import torch
from torch import nn


class Dense(nn.Sequential):
    def __init__(self, observation_space):
        super().__init__(nn.Linear(observation_space.shape[0], 16), nn.Tanh(), nn.Linear(16, 8))


class PartlyFrozen(nn.Module):
    """Its frozen layer and its buffer differ each time that it is built."""

    def __init__(self, observation_space):
        super().__init__()
        self.backbone = nn.Linear(observation_space.shape[0], 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8).eval()
        self.norm.running_mean.normal_()
        self.head = nn.Linear(8, 8)
        self.unused = nn.Linear(2, 2)

    def forward(self, obs):
        return self.head(self.norm(self.backbone(obs)))


class Convolutional(nn.Module):
    """For images whose channels come last. It changes its input, and keeps its features."""

    def __init__(self, observation_space):
        super().__init__()
        self.conv = nn.Conv2d(observation_space.shape[-1], 4, 3, stride=2)
        self.layers = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.out = nn.LazyLinear(8)

    def forward(self, obs):
        obs /= 2
        self.features = self.layers(self.conv(obs.permute(0, 3, 1, 2).contiguous()))
        return self.out(self.features)


class Plain(nn.Module):
    """A CNN that can keep its channels last in memory, unless `flatten` needs the usual layout."""

    def __init__(self, observation_space, flatten=lambda x: x.flatten(1)):
        super().__init__()
        self.conv, self.flatten = nn.Conv2d(observation_space.shape[-1], 4, 3), flatten

    def forward(self, obs):
        return self.flatten(self.conv(obs.permute(0, 3, 1, 2).contiguous()))[:, ::40]


class NormAfterFixedFeatures(Plain):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, obs):
        features = self.conv(obs.permute(0, 3, 1, 2).contiguous()).detach()
        return self.norm(features).flatten(1)[:, ::40]


class Transformer(nn.Module):
    def __init__(self, observation_space, **options):
        super().__init__()
        options = {"dropout": 0.0, "batch_first": True, **options}
        self.embed = nn.Linear(observation_space.shape[-1], 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, **options)

    def forward(self, obs):
        return self.block(self.embed(obs)).mean(dim=1)


class Recurrent(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.lstm = nn.LSTM(observation_space.shape[-1], 8, batch_first=True)

    def forward(self, obs):
        return self.lstm(obs)[0][:, -1]


class Keyed(nn.Module):
    """For a Dict with the keys "a", "b" and "ignored"."""

    def __init__(self, observation_space):
        super().__init__()
        self.layer = nn.Linear(sum(observation_space[key].shape[0] for key in "ab"), 8)

    def forward(self, obs):
        return self.layer(torch.cat([obs["a"], obs["b"]], dim=1))
