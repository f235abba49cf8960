"""A model.py: ResNet-50 v1.5 in PyTorch, in FP16 with seeded weights. It needs no download."""

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from torch import nn


def convolution(before, after, size=1, stride=1, gain=1.0):
    layer, norm = (
        nn.Conv2d(before, after, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(after),
    )
    nn.init.kaiming_normal_(layer.weight)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(layer, norm)


class Bottleneck(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        narrow = after // 4
        self.branch = nn.Sequential(
            convolution(before, narrow),
            nn.ReLU(),
            convolution(narrow, narrow, 3, stride),
            nn.ReLU(),
            convolution(narrow, after, gain=0.3),  # Keeps the residual sums inside FP16's range.
        )
        self.shortcut = nn.Identity() if before == after else convolution(before, after, 1, stride)

    def forward(self, x):
        return torch.relu(self.shortcut(x) + self.branch(x))


def resnet50():
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 256 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class TritonPythonModel:
    def initialize(self, args):
        on_gpu = args["model_instance_kind"] == "GPU"
        self.device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        torch.manual_seed(0)
        self.network = resnet50().eval().to(self.device, torch.float16)

    @torch.inference_mode()
    def execute(self, requests):
        """One pass for the whole batch, so that a row's kernels depend on its neighbours."""
        images = [request.inputs()[0].as_numpy() for request in requests]
        batch = torch.from_numpy(np.concatenate(images)).to(self.device, torch.float16)
        logits = self.network(batch).float().cpu().split([len(each) for each in images])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("logits", x.numpy())]) for x in logits]
