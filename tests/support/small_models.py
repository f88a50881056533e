"""Small PyTorch loops with what other runtimes find hard: pooling, recurrence, attention and dropout."""

import torch
import transformers
from torch import nn

from support.live import Apply
from support.torch_runs import CLASSIFY, Setup, floats, ids


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(6, 4, 3, 2, 1),
        nn.ConvTranspose2d(4, 5, 3, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def lstm():
    return nn.Sequential(nn.LSTM(4, 5, batch_first=True), Apply(lambda both: both[0][:, -1]), nn.Linear(5, 3))


def gpt2():
    sizes = {"vocab_size": 12, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "use_cache": False}
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    return nn.Sequential(transformers.GPT2LMHeadModel(config), Apply(lambda output: output.logits))


def dropping():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3), nn.Dropout(0.2))


SETUPS = {
    "cnn": Setup(model=cnn, inputs=floats(3, 8, 8), **CLASSIFY),
    "lstm": Setup(model=lstm, inputs=floats(5, 4), clip=0.5),
    "gpt2": Setup(
        model=gpt2,
        inputs=ids(12, 6),
        scheduler=lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 20),
        **CLASSIFY,
    ),
}
DROPPING = Setup(model=dropping)
SCALED = Setup(scaler={"init_scale": 2.0**16, "growth_interval": 3})
