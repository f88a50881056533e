"""Builds the torch and optax optimizers that `convert` describes, as docs/convert.md says to."""

import operator

import numpy as np


def torch_trajectory(chain, start, gradients):
    import torch

    weight = torch.nn.Parameter(torch.tensor(start))
    optimizer, scaler, clips, schedulers = None, torch.amp.GradScaler("cpu", enabled=False), [], []
    for link in chain:
        stock, kwargs = operator.attrgetter(link["name"].removeprefix("torch."))(torch), link["kwargs"]
        if "GradScaler" in link["name"]:
            scaler = stock("cpu", **kwargs)
        elif "clip_grad" in link["name"]:
            clips.append((stock, kwargs))
        elif optimizer is None:
            optimizer = stock([weight], **kwargs)
        else:
            schedulers.append(stock(optimizer, **kwargs))
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale((weight * torch.tensor(gradient)).sum()).backward()
        scaler.unscale_(optimizer)
        for clip, kwargs in clips:
            clip([weight], **kwargs)
        scaler.step(optimizer)
        scaler.update()
        for scheduler in schedulers:
            scheduler.step()
    return weight.detach().numpy()


def optax_trajectory(chain, start, gradients):
    import optax

    def build(item):
        if isinstance(item, list):
            return [build(each) for each in item]
        if not isinstance(item, dict):
            return item
        return getattr(optax, item["name"].removeprefix("optax."))(
            **{key: build(value) for key, value in item["kwargs"].items()}
        )

    transformation, weight = optax.chain(*build(chain)), np.float32(start)
    state = transformation.init(weight)
    for gradient in gradients:
        updates, state = transformation.update(np.float32(gradient), state, weight)
        weight = optax.apply_updates(weight, updates)
    return np.asarray(weight)
