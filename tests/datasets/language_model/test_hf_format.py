"""Batches in Hugging Face's format, judged by one of its models."""

import numpy as np
import pytest
import torch
from support import write_h5

from batchloom import LanguageModelDataset, Loader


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
