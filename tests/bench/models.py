"""The models of the step benchmarks. Each gives the module, a batch and the optimizer, fused as PyTorch's best is."""

import torch
from torch import nn


def loss(logits, y):
    return nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())


def _adamw(model, rate=1e-5):
    return torch.optim.AdamW(model.parameters(), rate, fused=True)


def mlp():
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return model, torch.randn(128, 784), torch.randint(10, (128,)), _adamw(model)


def mnist():
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    return model, torch.rand(128, 1, 28, 28), torch.randint(10, (128,)), optimizer


def resnet18():
    import torchvision

    model = torchvision.models.resnet18()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4, fused=True)
    return model, torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)), optimizer


def mobilenet():
    import torchvision

    model = torchvision.models.mobilenet_v2()
    return model, torch.randn(8, 3, 128, 128), torch.randint(1000, (8,)), _adamw(model)


class _LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(64, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


def lstm():
    model = _LastState()
    return model, torch.randn(32, 64, 64), torch.randint(10, (32,)), _adamw(model)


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
    return model, *torch.randint(50257, (2, 4, 128)), _adamw(model, 1e-6)


SMALL = {"vocab_size": 8000, "hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}


def llama():
    import transformers

    model = _Logits(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, intermediate_size=1024)))
    return model, *torch.randint(8000, (2, 2, 256)), _adamw(model)


def bert():
    import transformers

    config = transformers.BertConfig(**SMALL, intermediate_size=1536)
    model = _Logits(transformers.BertForSequenceClassification(config))
    return model, torch.randint(8000, (4, 128)), torch.randint(2, (4,)), _adamw(model)


MODELS = {
    "MLP": mlp,
    "MNIST network": mnist,
    "ResNet-18": resnet18,
    "distilgpt2": distilgpt2,
    "MobileNetV2": mobilenet,
    "LSTM": lstm,
    "Llama": llama,
    "BERT": bert,
}
