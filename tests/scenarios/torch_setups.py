"""PyTorch runs, for each optimizer, scheduler, layer and exporter."""

import torch
import transformers
from support.torch_runs import (
    CLASSIFY,
    DYNAMO,
    DYNAMO_DEFAULTS,
    RECIPE,
    SCRIPT_DEFAULTS,
    Setup,
    cross_entropy,
    floats,
    ids,
    mlp,
)
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler as schedulers

SETUPS = {}


def add(name, **settings):
    assert name not in SETUPS
    SETUPS[name] = Setup(**settings)


def using(stock, *args, **settings):
    return lambda model: stock(model.parameters(), *args, **settings)


class Lambda(nn.Module):
    """Layers by keyword, and a forward function of the module and its input."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


IMAGES = {"model": convolutional, "inputs": floats(2, 6, 6)}

OPTIMIZERS = {
    "sgd_momentum": using(optim.SGD, 0.05, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "sgd_nesterov": using(optim.SGD, 0.02, momentum=0.8, nesterov=True, maximize=True),
    "adam": using(optim.Adam, 0.02, eps=1e-3, amsgrad=True, weight_decay=0.1, betas=(0.8, 0.99999)),
    "adamw": using(optim.AdamW, torch.tensor(0.02), eps=1e-3, weight_decay=0.3, foreach=False),
    "adamax": using(optim.Adamax, 0.02, eps=1e-2, weight_decay=0.1),
    "nadam": using(optim.NAdam, 0.02, weight_decay=0.2, decoupled_weight_decay=True, momentum_decay=0.3),
    "radam": using(optim.RAdam, 0.3, weight_decay=0.1),
    "adagrad": using(optim.Adagrad, 0.1, lr_decay=0.2, initial_accumulator_value=0.3, weight_decay=0.1),
    "adadelta": using(optim.Adadelta, 2.0, eps=1e-4, rho=0.8),
    "rmsprop": using(optim.RMSprop, 0.01, centered=True, momentum=0.5, eps=1e-2),
    "adafactor": using(optim.Adafactor, 0.4, weight_decay=0.2, eps=(1e-2, 1e-3)),
    "asgd": using(optim.ASGD, 0.2, lambd=0.2, t0=9, weight_decay=0.1),
    "rprop": using(optim.Rprop, 0.02, step_sizes=(1e-3, 0.04)),
    "transformers_adafactor": using(
        transformers.Adafactor, 0.02, weight_decay=0.2, relative_step=False, scale_parameter=False
    ),
}
if hasattr(optim, "Muon"):
    for adjustment in ("original", "match_rms_adamw"):
        OPTIMIZERS[f"muon_{adjustment}"] = lambda model, adjustment=adjustment: [
            optim.Muon([item for item in model.named_parameters() if item[1].ndim == 2], 0.02, adjust_lr_fn=adjustment),
            optim.AdamW([item for item in model.named_parameters() if item[1].ndim == 1], 0.02),
        ]
for name, optimizer in OPTIMIZERS.items():
    add(name, optimizer=optimizer)
add("sgd", optimizer=using(optim.SGD, 0.1, weight_decay=0.1), stateless=True)
add(
    "adafactor_kernels",
    optimizer=using(optim.Adafactor, 0.05),
    model=lambda: nn.Conv2d(2, 3, (2, 3)),
    inputs=floats(2, 4, 4),
)


def by_decay(model):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    return optim.AdamW(
        [{"params": matrices, "name": "matrices"}, {"params": vectors, "weight_decay": 0, "lr": 0.03}],
        0.02,
        weight_decay=0.3,
        eps=1e-3,
    )


def thaw_late(loop):
    loop.model[0].requires_grad_(loop.steps >= 4)


def overflow_once(loop):
    if loop.steps == 2:
        handle = loop.model[0].weight.register_hook(lambda gradient: (handle.remove(), gradient * torch.inf)[1])


add("groups", optimizer=by_decay)
add(
    "named_groups",
    optimizer=lambda model: optim.Adam(
        [{"params": model[i].named_parameters(str(i)), "lr": 0.01 * (i + 1)} for i in (4, 2, 0)]
    ),
)
add(
    "two_optimizers",
    clip=0.2,
    optimizer=lambda model: [
        optim.Adam(model[:3].parameters(), 0.02),
        optim.SGD(model[4].parameters(), 0.1, momentum=0.9),
    ],
)
add("frozen", prepare=lambda model: model[2].requires_grad_(False))
add("frozen_adagrad", prepare=lambda model: model[2].requires_grad_(False), optimizer=OPTIMIZERS["adagrad"])
add("left_out", optimizer=lambda model: optim.Adam(model[2:].parameters(), 0.02), args=("--freeze", "0.*"))
add("thawed_late", before_step=thaw_late)
add(
    "scaler",
    scaler={"growth_interval": 3, "growth_factor": 3.0, "backoff_factor": 0.25},
    clip=0.3,
    before_step=overflow_once,
    scheduler=lambda o: schedulers.ExponentialLR(o, 0.9),
)
add(
    "sparse_adam",
    model=lambda: nn.Sequential(nn.Embedding(30, 3, sparse=True), nn.Flatten(), nn.Linear(6, 2)),
    inputs=ids(30, 2),
    optimizer=lambda model: [optim.SparseAdam(model[0].parameters(), 0.1), optim.Adam(model[2].parameters(), 0.02)],
)

SCHEDULERS = {
    "step": lambda o: schedulers.StepLR(o, 4, 0.5),
    "multi_step": lambda o: schedulers.MultiStepLR(o, [3, 9, 9, 14], 0.6),
    "constant": lambda o: schedulers.ConstantLR(o, 0.3, 10),
    "linear": lambda o: schedulers.LinearLR(o, 0.2, 0.9, 14),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 15, 2.0),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 9, 0.002),
    "warm_restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2, 0.001),
    "even_restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 5),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.0, [0.03, 0.05], 2, 3, "triangular2"),
    "cyclic_exponential": lambda o: schedulers.CyclicLR(
        o, 0.01, 0.05, 3, mode="exp_range", gamma=0.9, cycle_momentum=False
    ),
    "one_cycle": lambda o: schedulers.OneCycleLR(o, [0.05, 0.02], 21, pct_start=0.45),
    "three_phases": lambda o: schedulers.OneCycleLR(
        o, 0.05, 20, pct_start=0.42, anneal_strategy="linear", three_phase=True
    ),
    "sequential": lambda o: schedulers.SequentialLR(
        o,
        [schedulers.LinearLR(o, 0.1, 1, 9), schedulers.ExponentialLR(o, 0.8), schedulers.CosineAnnealingLR(o, 8)],
        [9, 14],
    ),
    "after_lambda": lambda o: schedulers.SequentialLR(
        o, [schedulers.LambdaLR(o, lambda n: 0.3 * n), schedulers.CosineAnnealingLR(o, 20)], [3]
    ),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 9), schedulers.ExponentialLR(o, 0.9)]
    ),
    "chained_cosine": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o, 0.1, 1, 4), schedulers.CosineAnnealingLR(o, 10, 0.004)]
    ),
}
for name, scheduler in SCHEDULERS.items():
    add(f"schedule_{name}", optimizer=by_decay, scheduler=scheduler)
add("schedule_momentum", optimizer=OPTIMIZERS["sgd_momentum"], scheduler=lambda o: schedulers.OneCycleLR(o, 0.2, 20))
add("schedule_epochs", optimizer=OPTIMIZERS["sgd_momentum"], scheduler=lambda o: schedulers.StepLR(o, 2, 0.5), epoch=3)


def halve_by_hand(loop):
    if loop.steps == 3:
        loop.optimizer.param_groups[0]["lr"] /= 2


add("schedule_edited", scheduler=SCHEDULERS["step"], before_step=halve_by_hand)

NAMED_SCHEDULES = {
    "constant_with_warmup": {},
    "linear": {},
    "cosine": {"num_cycles": 0.8},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"power": 2.0, "lr_end": 0.001},
    "inverse_sqrt": {"timescale": 3},
    "cosine_with_min_lr": {"min_lr": 0.005},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.2},
    "warmup_stable_decay": {"num_decay_steps": 4, "min_lr_ratio": 0.1, "warmup_type": "cosine", "decay_type": "1-sqrt"},
}
for kind, extra in NAMED_SCHEDULES.items():
    add(
        f"transformers_{kind}",
        optimizer=by_decay,
        scheduler=lambda o, kind=kind, extra=extra: transformers.get_scheduler(kind, o, 9, 15, extra),
        args=(
            "--schedule",
            ",".join([f"{kind}:warmup=9,total=15", *(f"{key}={value}" for key, value in extra.items())]),
        ),
    )


def ignoring(output):
    return torch.randint(-1, output.shape[-1], output.shape[:-1]).apply_(lambda label: -100 if label < 0 else label)


def shares(output):
    return torch.rand_like(output)


WEIGHTS = torch.tensor([1.0, 2.0, 0.5])
add(
    "loss_smoothed",
    loss="cross_entropy:label_smoothing=0.2,weight=[1,2,0.5]",
    criterion=lambda p, y: cross_entropy(p, y, weight=WEIGHTS, label_smoothing=0.2),
    targets=ignoring,
)
add(
    "loss_probabilities",
    loss="cross_entropy:probabilities=true,label_smoothing=0.1",
    criterion=nn.CrossEntropyLoss(label_smoothing=0.1),
    targets=lambda p: shares(p).softmax(-1),
)
add(
    "loss_pixels",
    model=lambda: nn.Conv1d(2, 3, 1),
    inputs=floats(2, 3),
    loss="CrossEntropyLoss:reduction=sum",
    criterion=nn.CrossEntropyLoss(reduction="sum"),
    targets=ignoring,
)
add(
    "loss_nll",
    model=lambda: mlp().append(nn.LogSoftmax(-1)),
    loss="nll",
    criterion=functional.nll_loss,
    targets=ignoring,
)
add(
    "loss_kl",
    model=lambda: mlp().append(nn.LogSoftmax(-1)),
    loss="kl_div:reduction=batchmean",
    criterion=nn.KLDivLoss(reduction="batchmean"),
    targets=shares,
)
add("loss_binary", model=lambda: mlp().append(nn.Sigmoid()), loss="BCELoss", criterion=nn.BCELoss(), targets=shares)
add(
    "loss_logits",
    loss="binary_cross_entropy_with_logits:pos_weight=[1,2,0.5]",
    criterion=nn.BCEWithLogitsLoss(pos_weight=WEIGHTS),
    targets=shares,
)
add("loss_huber", loss="huber:delta=0.4", criterion=nn.HuberLoss(delta=0.4))
add("loss_smooth_l1", loss="smooth_l1:beta=0.4", criterion=nn.SmoothL1Loss(beta=0.4))
add("loss_l1", loss="mae", criterion=nn.L1Loss())
add(
    "loss_soft_margin",
    loss="SoftMarginLoss",
    criterion=nn.SoftMarginLoss(),
    targets=lambda p: torch.randn_like(p).sign(),
)


def decoder():
    def forward(m, x):
        h = functional.interpolate(m.norm(m.down(x)), scale_factor=2, mode="bilinear")
        h = functional.interpolate(m.instance(m.up(m.slope(h))), size=x.shape[2:], mode="bicubic", align_corners=True)
        h = functional.pad(torch.cat([h, x], 1), (1, 0, 0, 1), "reflect")
        return functional.avg_pool2d(functional.pixel_shuffle(m.last(h), 2), 3, 2, 1).cumsum(-1)

    return Lambda(
        forward,
        down=nn.Conv2d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2),
        norm=nn.GroupNorm(2, 4),
        slope=nn.PReLU(4),
        up=nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1, bias=False),
        instance=nn.InstanceNorm2d(2, affine=True),
        last=nn.Conv2d(4, 4, 1),
    )


def indexing():
    def forward(m, x):
        first, second = m.wide(x).chunk(2, -1)
        h = torch.stack([first * second.sigmoid(), second.flip(1)], 1)
        h[:, 0, 1:] = h[:, 1, :-1] * 2
        top = h.topk(2, -1).values.unbind(1)
        picked = h.gather(-1, h.detach().argmax(-1, keepdim=True)).squeeze(-1)
        return (
            torch.einsum("bti,bsi->bt", *top)
            + picked.logsumexp(1)
            + functional.normalize(first, dim=-1).tril().amax(-1)
        )

    return Lambda(forward, wide=nn.Linear(4, 8))


def recurrent(kind, **settings):
    width = 6 if settings.get("bidirectional") else 3
    return lambda: Lambda(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=kind(4, 3, batch_first=True, **settings), head=nn.Linear(width, 2)
    )


def tied():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 9))
    model[3].weight = model[0].weight
    return model


def encoder():
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True), 2, enable_nested_tensor=False
    )


def masked_rows(scale=None):
    """The first query may see no key at all."""

    def forward(m, x):
        h = m.project(x)[:, None]
        return (
            functional.scaled_dot_product_attention(h, h, h, torch.ones(3, 3, dtype=torch.bool).tril(-1), scale=scale)[
                :, 0
            ]
            + x
        )

    return Lambda(forward, project=nn.Linear(4, 4))


def lowered_rows():
    """Looks like that, but PyTorch itself gives the first query the average of all the values."""

    def forward(m, x):
        h = m.project(x)
        bias = torch.where(torch.ones(3, 3, dtype=torch.bool).tril(-1), 0, torch.finfo(torch.float32).min)
        weights = (h @ h.mT + bias).softmax(-1)
        return torch.where(weights.isnan(), 0, weights) @ h

    return Lambda(forward, project=nn.Linear(4, 4))


def batch_norm_in_eval(model):
    model[1].eval()


SEQUENCES = {"inputs": floats(3, 4)}
TOKENS = {"inputs": ids(9, 3), **CLASSIFY}
for opset in (9, 11, 13, 15, 20):
    add(f"batch_norm_opset{opset}", **IMAGES, exporter=RECIPE | {"opset_version": opset})
add("batch_norm_eval_export", **IMAGES, exporter={"dynamo": False, "do_constant_folding": False})
add("batch_norm_frozen", **IMAGES, prepare=batch_norm_in_eval)
add("batch_norm_cumulative", model=lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, momentum=None)))
add(
    "batch_norm_untracked",
    model=lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3, track_running_stats=False)),
    exporter=DYNAMO,
)
add(
    "upsample_opset9",
    model=lambda: nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2), nn.ReLU6(), nn.ZeroPad2d(1), nn.Softmax(1)
    ),
    inputs=floats(2, 3, 3),
    exporter=RECIPE | {"opset_version": 9},
)
for label, exporter in {"script": RECIPE, "dynamo": DYNAMO, "optimized": DYNAMO_DEFAULTS}.items():
    add(f"indexing_{label}", model=indexing, **SEQUENCES, exporter=exporter)
    add(f"tied_{label}", model=tied, **TOKENS, exporter=exporter)
for label, exporter in {"script": RECIPE, "dynamo": DYNAMO}.items():
    add(f"decoder_{label}", model=decoder, inputs=floats(2, 5, 6), exporter=exporter)
    add(f"encoder_{label}", model=encoder, **SEQUENCES, exporter=exporter)
add("decoder_any_size", model=decoder, inputs=floats(2, 5, 6), exporter=RECIPE | {"opset_version": 13}, axes=(0, 2, 3))
add("masked_rows", model=masked_rows, **SEQUENCES, exporter=DYNAMO)
add("masked_rows_script", model=masked_rows, **SEQUENCES)
add("masked_rows_unscaled", model=lambda: masked_rows(1.0), **SEQUENCES, exporter=DYNAMO_DEFAULTS)
add("masked_rows_optimized", model=masked_rows, **SEQUENCES, exporter=DYNAMO_DEFAULTS)
add("lowered_rows", model=lowered_rows, **SEQUENCES, exporter=DYNAMO)
add("tied_split", model=tied, **TOKENS, exporter=SCRIPT_DEFAULTS)
add("transposed", **SEQUENCES, exporter=SCRIPT_DEFAULTS, optimizer=OPTIMIZERS["adafactor"])
add("parameters_as_inputs", exporter=RECIPE | {"export_params": False})
add("lstm", model=recurrent(nn.LSTM, num_layers=2, bidirectional=True), **SEQUENCES, axes=(0, 1))
add("gru", model=recurrent(nn.GRU, bidirectional=True), **SEQUENCES, exporter=RECIPE | {"opset_version": 11})
add("rnn", model=recurrent(nn.RNN, nonlinearity="relu"), **SEQUENCES)
add("padding", model=lambda: nn.Sequential(nn.Embedding(9, 4, padding_idx=2), nn.Linear(4, 9)), **TOKENS)
add("float64", model=lambda: mlp().double(), inputs=lambda rows: torch.randn(rows, 4).double())


class Logits(nn.Module):
    """As people wrap a model of transformers to export it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if self.model.main_input_name != "input_ids":
            return self.model(x).logits
        extra = {"decoder_input_ids": x.flip(1)} if self.model.config.is_encoder_decoder else {}
        return self.model(x, attention_mask=torch.ones_like(x), use_cache=False, **extra).logits


SMALL = {
    "vocab_size": 9,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TRANSFORMERS = {
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SMALL, **NO_DROPOUT, max_position_embeddings=7, pad_token_id=None)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=9,
            n_embd=8,
            n_layer=2,
            n_head=2,
            n_positions=7,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            bos_token_id=1,
            eos_token_id=2,
        )
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, num_key_value_heads=1, pad_token_id=0)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, dropout_rate=0.0)
    ),
}
for name, build in TRANSFORMERS.items():
    add(name, model=lambda build=build: Logits(build()), **TOKENS, optimizer=by_decay, clip=1.0, axes=(0, 1))
add("llama_dynamo", model=lambda: Logits(TRANSFORMERS["llama"]()), **TOKENS, exporter=DYNAMO, axes=(0, 1))
add("llama_opset23", model=lambda: Logits(TRANSFORMERS["llama"]()), **TOKENS, exporter=DYNAMO | {"opset_version": 23})
