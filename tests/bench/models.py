"""The models of the step benchmarks. Each gives the module, a batch and the optimizer."""

import torch
from torch import nn


def loss(logits, y):
    return nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())


def mlp():
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return model, torch.randn(128, 784), torch.randint(10, (128,)), torch.optim.AdamW(model.parameters(), 1e-5)


def mnist():
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    return model, torch.rand(128, 1, 28, 28), torch.randint(10, (128,)), torch.optim.Adam(model.parameters(), 1e-5)


class _Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)),
        )
        shortcut = (nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)) if stride > 1 else ()
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *map(_Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4)
    return model, torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)), optimizer


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, attention_mask=torch.ones_like(x), use_cache=False).logits


def distilgpt2():
    """Its architecture, dropout included, with random weights."""
    import transformers

    model = _Logits(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)))
    tokens = torch.randint(50257, (2, 4, 128))
    return model, *tokens, torch.optim.AdamW(model.parameters(), 1e-6)


MODELS = {"MLP": mlp, "distilgpt2": distilgpt2, "ResNet-18": resnet18, "MNIST network": mnist}
