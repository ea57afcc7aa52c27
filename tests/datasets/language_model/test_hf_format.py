"""Batches in Hugging Face's format, judged by one of its models."""

import numpy as np
import pytest
import torch
from support import write_h5
from support.language import write_jsonl

from batchloom import DataError, LanguageModelDataset, Loader
from batchloom.cli.main import main


@pytest.mark.parametrize("options", [{}, {"mask": True}, {"eos_token_id": 3}], ids=str)
def test_a_causal_model_has_the_loss_of_inputs_and_targets(tmp_path, options):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 17, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=3, eos_token_id=3, initializer_range=0.5)).eval()
    rng = np.random.default_rng(0)
    path = write_h5(tmp_path / "a.h5", train=rng.integers(0, 11, 200), train_mask=rng.random(200) < 0.6)
    hf, ours = (
        next(iter(Loader(LanguageModelDataset(path, 16, batch_format=form, **options), batch_size=8)))
        for form in ("hf", "shifted")
    )
    logits = model(ours["inputs"], position_ids=ours.get("position_ids")).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), ours["targets"], reduction="none")
    torch.testing.assert_close(model(**hf).loss, losses[ours.get("mask", ...)].mean())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_examples_stay_apart(tmp_path, attention):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=9, initializer_range=0.5, attn_implementation=attention, **sizes))
    path = write_h5(tmp_path / "a.h5", train=[1, 2, 3, 8, 4, 5, 6, 8] * 2)
    [batch] = Loader(LanguageModelDataset(path, 7, examples="pack", eos_token_id=8, batch_format="hf"))
    alone = model.eval()(batch["input_ids"][:, 4:]).logits
    torch.testing.assert_close(model(**batch).logits[:, 4:], alone, atol=1e-4, rtol=0)


@pytest.fixture
def pairs(tmp_path):
    records = [{"p": "q" * length, "r": "yes"} for length in (4, 40, 2, 30)]
    flags = ["--prompt-key", "p", "--response-key", "r", "--tokenizer", "bytes", "--val", "0", "--test", "0"]
    assert main(["tokenize", write_jsonl(tmp_path / "a.jsonl", records), *flags]) == 0
    return tmp_path / "a.h5"


def learnt(source, **options):
    dataset = LanguageModelDataset(source, 15, batch_format="hf", **options)
    return [[label for label in sample["labels"][1:].tolist() if label != -100] for sample in dataset]


@pytest.mark.parametrize("examples", ["pad", "pack", None])
def test_the_stored_mask_applies_and_leaves_no_sample_empty(pairs, examples):
    options = {"examples": examples, "overlong": "truncate"} if examples else {}
    labels = learnt(pairs, **options)
    assert all(labels)
    assert set().union(*labels) == {*b"yes", 256}
    assert ord("q") in set().union(*learnt(pairs, mask=False, **options))


def test_windows_that_move_are_refused_if_one_may_be_empty(pairs):
    with pytest.raises(DataError, match="nothing to learn in some windows"):
        learnt(pairs, offset="random")


def test_plain_text_beside_pairs_is_learnt_whole(pairs, tmp_path):
    (tmp_path / "b.txt").write_text("z" * 40)
    assert main(["tokenize", str(tmp_path / "b.txt"), "--tokenizer", "bytes", "--val", "0", "--test", "0"]) == 0
    dataset = LanguageModelDataset([pairs, tmp_path / "b.h5"], 15, batch_format="hf")
    labels = torch.cat([batch["labels"] for batch in Loader(dataset)])
    assert set(labels.unique().tolist()) == {*b"yesz", 256, -100}
