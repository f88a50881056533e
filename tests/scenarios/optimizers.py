import numpy as np

from scenarios.base import ALL, BATCH, BOTH, STEPS_BEFORE, add, chain, embedded

K3, LEGACY = ("keras3",), ("legacy",)
EPS = {"epsilon": 1e-3}


def stock(name, rate=0.02, **settings):
    return lambda k: getattr(k.optimizers, name)(rate, **settings)


RULES = {
    "momentum": (ALL, stock("SGD", 0.05, momentum=0.9)),
    "nesterov": (ALL, stock("SGD", 0.05, momentum=0.8, nesterov=True)),
    "adam": (ALL, stock("Adam", **EPS)),
    "amsgrad": (ALL, stock("Adam", beta_2=0.7, amsgrad=True, **EPS)),
    "adamw": (BOTH, stock("AdamW", weight_decay=0.3, **EPS)),
    "adagrad": (ALL, stock("Adagrad", 0.2, epsilon=0.05)),
    "adadelta": (ALL, stock("Adadelta", 1.0, **EPS)),
    "adamax": (ALL, stock("Adamax", **EPS)),
    "nadam": (ALL, stock("Nadam", **EPS)),
    "rmsprop": (ALL, stock("RMSprop", 0.01, epsilon=0.01)),
    "rmsprop_centered": (ALL, stock("RMSprop", 0.01, momentum=0.7, centered=True, epsilon=0.01)),
    "ftrl": (
        ALL,
        stock(
            "Ftrl",
            0.5,
            l1_regularization_strength=1e-3,
            l2_regularization_strength=0.02,
            beta=0.1,
            l2_shrinkage_regularization_strength=0.01,
            learning_rate_power=-0.6,
        ),
    ),
    "adafactor": (BOTH, stock("Adafactor", 0.3, weight_decay=0.05)),
    "lion": (BOTH, stock("Lion", 0.01)),
    "lamb": (K3, stock("Lamb", weight_decay=0.2, **EPS)),
    "muon": (K3, stock("Muon", exclude_layers=["sequential/b/"], adam_lr_ratio=0.5, weight_decay=0.2, **EPS)),
    "schedule_free": (
        ("keras3", "jax", "torch"),
        stock("ScheduleFreeAdamW", 0.05, warmup_steps=10, weight_decay=0.1, **EPS),
    ),
    "clipvalue": (ALL, stock("Adam", clipvalue=0.03, **EPS)),
    "clipnorm": (ALL, stock("Adam", clipnorm=0.1, **EPS)),
    "global_clipnorm": (ALL, stock("Adam", global_clipnorm=0.3, **EPS)),
    "sgdw": (LEGACY, lambda k: k.addons.SGDW(0.02, 0.05, momentum=0.9, exclude_from_weight_decay=["bias"])),
    "addons_adamw": (LEGACY, lambda k: k.addons.AdamW(k.schedules.ExponentialDecay(0.03, 5, 0.5), 0.02, **EPS)),
    "addons_lamb": (LEGACY, lambda k: k.addons.LAMB(0.02, weight_decay=0.2, exclude_from_weight_decay=["bias"], **EPS)),
    "radam": (
        LEGACY,
        lambda k: k.addons.RectifiedAdam(
            0.1,
            weight_decay=0.1,
            total_steps=15,
            warmup_proportion=0.6,
            min_lr=0.02,
            amsgrad=True,
            sma_threshold=9.0,
            **EPS,
        ),
    ),
    "lookahead": (LEGACY, lambda k: k.addons.Lookahead(k.optimizers.Adam(0.05, clipvalue=1e-3, **EPS), 3, 0.6)),
}
for name, (frameworks, optimizer) in RULES.items():
    add(name, frameworks=frameworks, optimizer=optimizer)
    # Ids repeat within a batch, and some rows are never looked up.
    add(f"{name}_embedding", frameworks=frameworks, optimizer=optimizer, model=embedded)

add("adam_embedding_dense", frameworks=("jax",), model=embedded)
add("sgd", frameworks=ALL, optimizer=stock("SGD", 0.1), stateless=True)
add(
    "sgdw_plain_embedding",
    frameworks=LEGACY,
    optimizer=lambda k: k.addons.SGDW(0.02, 0.1),
    model=embedded,
    stateless=True,
)
add("sgd_weight_decay", optimizer=stock("SGD", 0.1, momentum=0.5, weight_decay=0.3))
add("value_then_norm", frameworks=LEGACY, optimizer=stock("Adam", clipvalue=0.05, clipnorm=0.1, **EPS))
add("ema", frameworks=(*BOTH, "jax"), optimizer=stock("Adam", use_ema=True, ema_momentum=0.7, **EPS))
add("ema_overwrite", optimizer=stock("Adam", use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=4, **EPS))
add("static_scale", frameworks=K3, optimizer=stock("Adam", loss_scale_factor=64.0, clipnorm=0.2, **EPS))
add(
    "accumulate",
    frameworks=("keras3", "jax"),
    optimizer=lambda k: k.optimizers.Nadam(
        k.schedules.ExponentialDecay(0.05, 4, 0.7),
        gradient_accumulation_steps=3,
        global_clipnorm=0.2,
        weight_decay=0.2,
        use_ema=True,
        ema_momentum=0.6,
        ema_overwrite_frequency=2,
        **EPS,
    ),
)
add(
    "accumulate_embedding", frameworks=K3, model=embedded, optimizer=stock("Adam", gradient_accumulation_steps=2, **EPS)
)
add(
    "moving_average",
    frameworks=LEGACY,
    optimizer=lambda k: k.addons.MovingAverage(
        k.optimizers.SGD(0.05, momentum=0.9), 0.6, start_step=9, dynamic_decay=True
    ),
)


def sparing_biases(k):
    optimizer = k.optimizers.AdamW(0.02, weight_decay=0.5, **EPS)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


add("no_decay", optimizer=sparing_biases, args=("--no-decay", "*/bias"))

SCHEDULES = {
    "exponential": lambda s: s.ExponentialDecay(0.1, 5, 0.6),
    "staircase": lambda s: s.ExponentialDecay(0.1, 3, 0.6, staircase=True),
    "inverse_time": lambda s: s.InverseTimeDecay(0.1, 4, 0.7, staircase=True),
    "piecewise": lambda s: s.PiecewiseConstantDecay([3, 9, 12], [0.1, 0.05, 0.2, 0.01]),
    "polynomial": lambda s: s.PolynomialDecay(0.1, 12, 0.02, power=2.0),
    "polynomial_cycle": lambda s: s.PolynomialDecay(0.1, 4, 0.02, power=0.5, cycle=True),
    "cosine": lambda s: s.CosineDecay(0.1, 13, alpha=0.1),
    "cosine_warmup": lambda s: s.CosineDecay(0.01, 5, alpha=0.2, warmup_target=0.1, warmup_steps=9),
    "restarts": lambda s: s.CosineDecayRestarts(0.1, 1, m_mul=0.8, alpha=0.05),
    "restarts_even": lambda s: s.CosineDecayRestarts(0.1, 3, t_mul=1.0),
}
# Under XLA this one falls at step 42, since 41 * (1 / 41) is below 1.
add("late_stair", frameworks=("jax",), optimizer=lambda k: late_stair(k))


def late_stair(k):
    optimizer = k.optimizers.SGD(k.schedules.ExponentialDecay(0.1, 41, 0.1, staircase=True), 0.5)
    optimizer._iterations.assign(30)
    return optimizer


for name, schedule in SCHEDULES.items():
    add(name, frameworks=("keras3", "legacy"), optimizer=lambda k, *, s=schedule: k.optimizers.SGD(s(k.schedules), 0.5))
add(
    "decay",
    frameworks=LEGACY,
    optimizer=lambda k: k.optimizers.Adam(SCHEDULES["cosine"](k.schedules), decay=0.1, **EPS),
)


def scaled(k, **settings):
    wrapper = k.keras.optimizers.LossScaleOptimizer if k.keras3 else k.keras.mixed_precision.LossScaleOptimizer
    return wrapper(k.optimizers.Adam(k.schedules.ExponentialDecay(0.05, 4, 0.7), **EPS), **settings)


def overflow(data):
    """At this scale the gradient of one batch overflows, although its loss does not."""
    data["y"][BATCH * (STEPS_BEFORE + 3)] = np.float32(1e12)


DYNAMIC = {"initial_scale": 2.0**100, "dynamic_growth_steps": 3}
add("dynamic_scale", frameworks=K3, optimizer=lambda k: scaled(k, **DYNAMIC), edit_data=overflow)
add(
    "dynamic_scale_bundle",
    frameworks=("keras2", "legacy"),
    optimizer=lambda k: scaled(k, **DYNAMIC),
    edit_data=overflow,
    format="checkpoint",
)
add("dynamic_scale_embedding", frameworks=K3, optimizer=scaled, model=embedded)
add("fixed_scale", frameworks=("keras2", "legacy"), optimizer=lambda k: scaled(k, dynamic=False, initial_scale=256))


def multi_by_path(k, first="sequential/a/.*", second=".*/b/kernel"):
    by_pattern = {
        first: k.optimizers.SGD(0.0),
        second: k.optimizers.Nadam(0.02, global_clipnorm=0.05, **EPS),
    }
    return k.optimizers.MultiOptimizer(k.optimizers.OptimizerMap(k.optimizers.RMSprop(0.01, **EPS), by_pattern))


def multi_by_layer(k, model):
    inner = [k.optimizers.Adam(0.02, **EPS), k.optimizers.SGD(0.0), k.optimizers.SGD(0.05, 0.9, nesterov=True)]
    return k.addons.MultiOptimizer(list(zip(inner, model.layers, strict=True)))


add("multi", frameworks=K3, optimizer=lambda k: multi_by_path(k))
add("multi_by_name", frameworks=K3, optimizer=lambda k: multi_by_path(k, ".*a/.*", ".*b/kernel"))
add("multi_addons", frameworks=LEGACY, optimizer=multi_by_layer, format="checkpoint")


def constrained(k):
    limits, dense = k.keras.constraints, k.layers.Dense
    return chain(
        k,
        (4,),
        dense(4, "tanh", kernel_constraint=limits.MaxNorm(0.8), bias_constraint=limits.NonNeg()),
        dense(4, "tanh", kernel_constraint=limits.UnitNorm(axis=1)),
        dense(2, kernel_constraint=limits.MinMaxNorm(0.5, 0.7, rate=0.6, axis=[0, 1])),
    )


add("constraints", frameworks=ALL, model=constrained)
add("constraints_ema", model=constrained, optimizer=stock("Adam", use_ema=True, ema_overwrite_frequency=3, **EPS))
