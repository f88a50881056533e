"""Saving runs from transformers' Trainer."""

import onnx_resume
import pytest
import torch
import transformers
from onnx_resume.transformers import SaveRun
from support.resuming import assert_only_warm_continues
from support.sampling import sampled

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
LANGUAGE_MODELS = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {"intermediate_size": 8, "num_key_value_heads": 1},
    "bert": {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def built(family, kind):
    torch.manual_seed(0)
    return family.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **LANGUAGE_MODELS[kind]))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def assert_continues(folder, model, batch, example, kind=InOrder, parts=1, **settings):
    """Each update takes the whole `batch`. Returns the run."""
    rows = len(batch["labels"])
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows // parts,
        gradient_accumulation_steps=parts,
        max_steps=12,
        save_steps=5,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        **{"learning_rate": 0.02, "adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 3, "max_grad_norm": 0.3},
        **settings,
    )
    trainer = kind(
        model, arguments, train_dataset=[{key: each[row] for key, each in batch.items()} for row in range(rows)]
    )
    trainer.add_callback(SaveRun(trainer, example))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(trainer.state.global_step))
    trainer.train()
    assert calls.count(10) == parts, "the second save calls the model no more"

    run = onnx_resume.load(folder / "checkpoint-5/run.onnx")
    cold = run.updated({name: value * 0 for name, value in run.state().items() if name.endswith(("/m", "/v"))})
    curves = ([resumed.step(batch) for _ in range(7)] for resumed in (run.trainer(), cold.trainer()))
    assert_only_warm_continues(*curves, [entry["loss"] for entry in trainer.state.log_history[5:12]])
    assert onnx_resume.load(folder / "checkpoint-10/run.onnx").proved == run.proved
    return run


@pytest.mark.parametrize(
    ("kind", "masked"),
    sampled([(kind, masked) for kind in LANGUAGE_MODELS for masked in (True, False)], covering=list, spreading=repr),
)
def test_a_language_model(tmp_path, kind, masked):
    model = built(transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM, kind)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(20, (4, 6)))
    if masked:
        batch["attention_mask"] = torch.ones(4, 6, dtype=torch.long).tril(3)
    # The last rows have no padding, which a trace must not take for the rule.
    example = {name: value[2:] for name, value in batch.items()}
    assert_continues(tmp_path, model, batch, example, label_smoothing_factor=0.1 * (masked and kind == "llama"))


class MeanOfBatches(InOrder):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.model_accepts_loss_kwargs = False


@pytest.mark.parametrize("kind", [InOrder, MeanOfBatches])
@pytest.mark.parametrize("task", ["classes", "tokens"])
def test_accumulation(tmp_path, task, kind):
    family = transformers.AutoModelForCausalLM if task == "tokens" else transformers.AutoModelForSequenceClassification
    model, tokens = built(family, "llama" if task == "tokens" else "bert"), torch.randint(1, 20, (6, 8))
    # The batches of an update have different numbers of labels, and the example's rows do not.
    labels = tokens.masked_fill(torch.ones(6, 8).triu(3) > 0, -100) if task == "tokens" else tokens[:, 0] % 2
    batch = {"input_ids": tokens, "labels": labels}
    example = {name: value[[5, 5]] for name, value in batch.items()}
    run = assert_continues(tmp_path, model, batch, example, kind, parts=3)

    shorter = {name: value[:3] for name, value in batch.items()}
    if (task, kind) == ("tokens", InOrder):
        assert run.trainer().step(shorter) > 0
    else:
        with pytest.raises(onnx_resume.Error, match="rows"):
            run.trainer().step(shorter)
