"""Fine-tunes a pretrained language model with LoRA: in the Trainer, then in `onnx-resume train`, then in the Trainer.

    ./dev exec python samples/lora/demo.py [MODEL]

It downloads the model, and prints the losses beside those of a Trainer that never stopped.
"""

from __future__ import annotations

import csv
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_resume
import peft
import torch
import transformers
from onnx_resume.transformers import SaveRun

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEFT, BACK, END, ROWS, TOKENS = 4, 9, 14, 2, 32


def new_trainer(name: str, tokens: torch.Tensor, folder: Path) -> Any:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig("CAUSAL_LM", r=8))
    for layer in model.modules():  # Two runtimes draw different masks.
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=2e-3,
        warmup_steps=2,
        max_steps=END,
        per_device_train_batch_size=ROWS,
        train_sampling_strategy="sequential",
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]
    )
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


class SaveOnce(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step == LEFT


def losses_of(trainer: Any, checkpoint: Path | None = None) -> list[float]:
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def command(*arguments: object) -> None:
    subprocess.run(["onnx-resume", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def went_on(name: str, tokens: torch.Tensor, run: Path) -> list[float]:
    data, log, checkpoint = (run.with_suffix(each) for each in (".npz", ".csv", ".checkpoint"))
    rows = tokens[LEFT * ROWS : BACK * ROWS].numpy()
    np.savez(data, input_ids=rows, labels=rows)
    command("train", run, "--data", data, "--batch-size", ROWS, "--no-shuffle", "--log", log, "-o", run)
    command("import", run, "--to", "trainer", "-o", checkpoint)
    in_runtime = [float(row["loss"]) for row in csv.DictReader(log.read_text().splitlines())]
    return in_runtime + losses_of(new_trainer(name, tokens, run.parent), checkpoint)


def main(name: str, folder: Path) -> None:
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    listed = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    tokens = torch.tensor(listed * END)[: END * ROWS * TOKENS].view(-1, TOKENS)

    trainer = new_trainer(name, tokens, folder)
    trainer.add_callback(SaveOnce())
    trainer.add_callback(SaveRun(trainer, dict.fromkeys(("input_ids", "labels"), tokens[:ROWS])))
    expected = np.array(losses_of(trainer)[LEFT:])

    warm = folder / f"checkpoint-{LEFT}" / "run.onnx"
    run = onnx_resume.load(warm)
    moments = {key: value * 0 for key, value in run.state().items() if key.endswith(("/m", "/v"))}
    run.updated(moments).save(cold := folder / "cold.onnx")
    curves = [np.array(went_on(name, tokens, each)) for each in (warm, cold)]

    print("step  where        never stopped   resumed   without the optimizer state")
    for step, row in enumerate(zip(expected, *curves, strict=True), LEFT + 1):
        print(f"{step:4}  {'train' if step <= BACK else 'Trainer':9}{row[0]:17.6f}{row[1]:10.6f}{row[2]:30.6f}")
    gap, cold_gap = (np.abs(curve / expected - 1).max() for curve in curves)
    print(f"largest relative gap {gap:.1e}, and {cold_gap:.1e} without the optimizer state")
    if not gap < 1e-4 < cold_gap:
        sys.exit("the curves do not show a resumed run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else MODEL, Path(scratch))
