"""PyTorch encoders for the benchmarks."""

import os

import torch
from torch import nn


class OnGpu(nn.Sequential):
    """The Nature CNN, for images whose channels come last. With no GPU it stays on the CPU."""

    def __init__(self, observation_space) -> None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic products need it.
        torch.use_deterministic_algorithms(True)
        super().__init__(
            *(nn.Conv2d(observation_space.shape[-1], 32, 8, 4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.LazyLinear(512), nn.ReLU()),
        )
        self.to("cuda" if torch.cuda.is_available() else "cpu")

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return super().forward(obs.permute(0, 3, 1, 2))
