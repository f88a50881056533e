"""The same models in PyTorch, Keras, Flax and Equinox, and the moves between them. It runs in a JAX process."""

import importlib
from pathlib import Path

import equinox
import jax
import keras
import numpy as np
import onnx_resume
import optax
import torch
from flax import linen
from onnx_resume.optax import call
from torch import nn

from support.optax_loops import take_steps


class _PytreeTypes:
    def __contains__(self, kind):
        return jax.tree_util.default_registry.is_node(kind)


# NNX in Flax 0.12.12 imports a private table that JAX 0.12.2 lacks, to ask whether a type is a pytree.
vars(importlib.import_module("jax._src.tree_util")).setdefault("_registry", _PytreeTypes())
nnx = importlib.import_module("flax.nnx")

# Most matrices are square, so no shape tells which way they lie or which is which.
WIDTH, HEADS, LENGTH, WORDS, BEFORE, AFTER = 8, 2, 5, 8, 4, 6
PARTS = ("query", "key", "value", "output")
EPSILON = 1e-3  # The key's bias has only rounding for a gradient, which a smaller one would magnify.


def batches():
    random = np.random.default_rng(0)
    words = random.integers(0, WORDS, (BEFORE + AFTER, 6, LENGTH))
    meanings = np.float32(random.normal(size=(WORDS, 3)))
    return [(np.int32(x), meanings[x] + meanings[x[:, ::-1]]) for x in words]


class Text:
    """An embedding, attention to the first `memory` features, a normalization and two dense layers."""

    def __init__(self, memory):
        self.memory = memory

    def _forward(self, layers, words, attend, tanh):
        x = layers.embed(words)
        return layers.head(tanh(layers.body(layers.norm(x + attend(layers.attention, x, x[..., : self.memory])))))

    def torch(text):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(WORDS, WIDTH)
                self.attention = nn.MultiheadAttention(
                    WIDTH, HEADS, batch_first=True, kdim=text.memory, vdim=text.memory
                )
                self.norm, self.body, self.head = (
                    nn.LayerNorm(WIDTH, 1e-6),
                    nn.Linear(WIDTH, WIDTH),
                    nn.Linear(WIDTH, 3),
                )

            def forward(self, words):
                return text._forward(self, words, lambda layer, x, memory: layer(x, memory, memory)[0], torch.tanh)

        return Net()

    def keras(self):
        layers, words = keras.layers, keras.Input((LENGTH,), dtype="int32")
        x = layers.Embedding(WORDS, WIDTH, embeddings_initializer="he_normal", name="embed")(words)
        x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS, name="attention")(x, x[:, :, : self.memory])
        x = layers.Dense(WIDTH, "tanh", name="body")(layers.LayerNormalization(epsilon=1e-6, name="norm")(x))
        return keras.Model(words, layers.Dense(3, name="head")(x))

    def linen(text):
        class Net(linen.Module):
            def setup(self):
                self.embed, self.attention = linen.Embed(WORDS, WIDTH), linen.MultiHeadDotProductAttention(HEADS)
                self.norm, self.body, self.head = linen.LayerNorm(), linen.Dense(WIDTH), linen.Dense(3)

            def __call__(self, words):
                return text._forward(self, words, lambda layer, *inputs: layer(*inputs), jax.numpy.tanh)

        return Net().init(jax.random.key(0), batches()[0][0]), Net().apply

    def nnx(text):
        class Net(nnx.Module):
            def __init__(self, rngs):
                self.embed, self.norm = nnx.Embed(WORDS, WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
                self.attention = nnx.MultiHeadAttention(
                    HEADS, WIDTH, in_kv_features=text.memory, decode=False, rngs=rngs
                )
                self.body, self.head = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 3, rngs=rngs)

            def __call__(self, words):
                return text._forward(self, words, lambda layer, *inputs: layer(*inputs), jax.numpy.tanh)

        definition, params = nnx.split(Net(nnx.Rngs(0)))
        return params, lambda params, words: nnx.merge(definition, params)(words)

    def equinox(text):
        class Net(equinox.Module):
            embed: equinox.Module
            attention: equinox.Module
            norm: equinox.Module
            body: equinox.Module
            head: equinox.Module

            def __call__(self, words):
                x = jax.vmap(self.embed)(words)
                x += self.attention(x, x[:, : text.memory], x[:, : text.memory])
                return jax.vmap(lambda each: self.head(jax.numpy.tanh(self.body(self.norm(each)))))(x)

        layers, key = equinox.nn, jax.random.key(0)
        biases = {f"use_{part}_bias": True for part in PARTS}
        net = Net(
            layers.Embedding(WORDS, WIDTH, key=key),
            layers.MultiheadAttention(HEADS, WIDTH, text.memory, text.memory, **biases, key=key),
            layers.LayerNorm(WIDTH, 1e-6),
            layers.Linear(WIDTH, WIDTH, key=key),
            layers.Linear(WIDTH, 3, key=key),
        )
        params, static = equinox.partition(net, equinox.is_array)
        return params, lambda params, words: jax.vmap(equinox.combine(params, static))(words)


def _torch_losses(module, optimizer, data):
    losses = []
    for x, y in data:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(y))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _keras_losses(model, data):
    losses = []
    for batch in data:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(*batch)))
    return losses


TORCH_RULES = {
    "adam": lambda weights: torch.optim.Adam(weights, 0.02, eps=EPSILON),
    "nadam": lambda weights: torch.optim.NAdam(weights, 0.02, eps=EPSILON),
    "adafactor": lambda weights: torch.optim.Adafactor(weights, 0.1, eps=(EPSILON, 1e-3)),
}


def _keras_optimizer(rule, model):
    optimizer = {
        "adam": lambda: keras.optimizers.Adam(0.02, epsilon=EPSILON),
        "clipnorm": lambda: keras.optimizers.Adam(0.02, epsilon=EPSILON, clipnorm=0.05),
        "groups": lambda: keras.optimizers.AdamW(0.02, weight_decay=2.0, epsilon=EPSILON),
    }[rule]()
    if rule == "groups":
        optimizer.exclude_from_weight_decay([model.get_layer("attention").value_dense.kernel])
    return optimizer


def _leave(source, model, rule):
    """The run, the same with a fresh optimizer, and the source's own next losses."""
    before, after = batches()[:BEFORE], batches()[BEFORE:]
    if source == "torch":
        optimizer = TORCH_RULES[rule](model.parameters())
        _torch_losses(model, optimizer, before)
        options = {"optimizer": optimizer, "loss": "mse", "example": tuple(map(torch.tensor, before[0]))}
        runs = [onnx_resume.export(model, fresh_optimizer=fresh, **options) for fresh in (False, True)]
        return runs, _torch_losses(model, optimizer, after)
    if source == "keras":
        model.compile(_keras_optimizer(rule, model), "mse")
        _keras_losses(model, before)
        runs = [onnx_resume.export(model, fresh_optimizer=fresh, prove=False) for fresh in (False, True)]
        return runs, _keras_losses(model, after)
    (params, apply), settings = model, {"learning_rate": 0.02, "eps": EPSILON}
    optimizer = getattr(optax, rule)(**settings)
    params, state, _ = take_steps(apply, params, optimizer, optimizer.init(params), before)
    runs = [
        onnx_resume.export(params, state=each, recipe=call(rule, **settings))
        for each in (state, optimizer.init(params))
    ]
    return runs, take_steps(apply, params, optimizer, state, after)[2]


def _go_on(target, model, run, data, **options):
    """The losses, the kind of optimizer, and the run after them."""
    if target == "torch":
        resumed = run.to_torch(model, **options)
        return _torch_losses(model, resumed.optimizer, data), type(resumed.optimizer).__name__, resumed.to_run()
    if target == "keras":
        run.to_keras(model, loss="mse", **options)
        return _keras_losses(model, data), type(model.optimizer).__name__, onnx_resume.export(model, prove=False)
    params, apply = model
    params, optimizer, state = run.to_optax(params, apply=apply, **options)
    params, state, losses = take_steps(apply, params, optimizer, state, data)
    return losses, None, onnx_resume.export(params, optimizer=optimizer, state=state)


def _fresh(framework, memory=WIDTH):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    return getattr(Text(memory), framework)()


def move(_, source, target, rule, memory):
    """Goes on in the target, and for the second half back in the source."""
    (run, cold), expected = _leave(source, _fresh(source, memory), rule)
    after, half = batches()[BEFORE:], AFTER // 2
    # A run from JAX has no graph to check a match by, and Equinox has other names for the projections.
    mapping = {f"attention/{part}_proj": f"attention.{part}" for part in PARTS} if source == "equinox" else None
    there, optimizer, later = _go_on(target, _fresh(target, memory), run, after[:half], mapping=mapping)
    back = _go_on(source, _fresh(source, memory), later, after[half:], prove=False)[0]
    control = _go_on(target, _fresh(target, memory), cold, after, mapping=mapping, prove=False)[0]
    return {"expected": expected, "losses": there + back, "cold": control, "optimizer": optimizer}


def save_twins(_, folder):
    """A run from Keras, and PyTorch's own checkpoint of the module that has taken it over."""
    model = _fresh("keras")
    model.compile(keras.optimizers.Adadelta(1.0), "mse")
    _keras_losses(model, batches()[:BEFORE])
    run = onnx_resume.export(model, prove=False)
    run.save(Path(folder, "keras.onnx"))
    resumed = run.to_torch(_fresh("torch"), prove=False)
    saved = {"model": resumed.model.state_dict(), "optimizer": resumed.optimizer.state_dict(), "step": BEFORE}
    torch.save(saved, Path(folder, "torch.pt"))


def refusals(_):
    def outcome(work):
        try:
            work()
        except onnx_resume.Error as error:
            return str(error)
        return "accepted"

    def without_queries():
        model = _fresh("keras")
        model.get_layer("attention").query_dense.trainable = False
        model.compile("adam", "mse")
        return model

    (packed, _), _ = _leave("torch", _fresh("torch"), "adam")
    square = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, use_bias=False)])
    square.compile("adam", "mse")
    return {
        "frozen in the run": outcome(
            lambda: onnx_resume.export(without_queries(), graph=False).to_torch(_fresh("torch"))
        ),
        "frozen in the model": outcome(lambda: packed.to_keras(without_queries(), prove=False)),
        "either way": outcome(lambda: onnx_resume.export(square, prove=False).to_optax({"weight": np.zeros((4, 4))})),
    }
