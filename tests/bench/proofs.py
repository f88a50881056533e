"""What the proof adds to a live export, beside one training step of the source."""

import torch

from bench import models
from bench.measuring import THREADS, Cost, in_process, peak_megabytes, repeated, report, seconds_of


def _resnet50():
    import torchvision

    model = torchvision.models.resnet50()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
    return model, torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)), optimizer


MODELS = {"MLP": models.mlp, "BERT": models.bert, "distilgpt2": models.distilgpt2, "ResNet-50": _resnet50}


def measure(name):
    import onnx_resume.torch

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    model, x, y, optimizer = MODELS[name]()

    def step():
        optimizer.zero_grad()
        models.loss(model(x), y).backward()
        optimizer.step()

    peer = repeated(step)
    graph = onnx_resume.torch.trace(model, example=(x, y), loss=models.loss)
    unproved, proved = (
        seconds_of(lambda prove=prove: onnx_resume.export(model, optimizer=optimizer, graph=graph, prove=prove))
        for prove in (False, True)
    )
    return (proved - unproved, peak_megabytes()), peer


def first_export(_folder):
    for name in MODELS:
        ours, peer = in_process("proofs:measure", name)
        report(f"The proof, {name}", Cost(*ours), Cost(*peer), "one step")
