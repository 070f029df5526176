"""Models as users write them, which fedcouple knows nothing about."""

import torch
from torch import nn
from torch.nn.functional import max_pool2d, relu


class LeNet(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(shape[0], 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(16 * 4 * 4, 120), nn.Linear(120, 84), nn.Linear(84, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = max_pool2d(relu(self.conv2(max_pool2d(relu(self.conv1(images)), 2))), 2)
        return self.fc3(relu(self.fc2(relu(self.fc1(maps.flatten(1))))))


def smooth(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Linear(shape[0], 64), nn.Tanh(), nn.Linear(64, classes))
