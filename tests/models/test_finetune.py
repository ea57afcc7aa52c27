"""Fine-tuning Hugging Face models, which are built tiny from their configs."""

import numpy as np
import pytest
import torch
import transformers
from support import write_h5
from support.commands import logged, train
from support.language import UNMARKED, save_tokenizer, write_jsonl

from batchloom import DataError, LanguageModelDataModule, LanguageModelDataset
from batchloom.demos import finetune
from batchloom.models.causal_lm import CausalLM

SHARED = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SHARED, n_positions=64, n_embd=32, n_layer=1, n_head=2),
    "llama": transformers.LlamaConfig(
        **SHARED, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    ),
}


def data_of(folder, **options):
    rng = np.random.default_rng(0)
    tokens = np.where(rng.random(200) < 0.15, 1, rng.integers(2, 300, 200))
    path = write_h5(folder / "a.h5", train=tokens, train_mask=rng.random(200) < 0.7)
    options = {"seq_len": 63, "batch_size": 100, "examples": "pack"} | options
    return LanguageModelDataModule(path, eos_token_id=1, mask=True, batch_format="hf", **options)


@pytest.mark.parametrize("options", [{}, {"cu_seqlens": True}, {"examples": "pad"}], ids=str)
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_batch_has_the_loss_of_its_examples_one_at_a_time(tmp_path, config, options):
    torch.manual_seed(0)
    config.save_pretrained(tmp_path)
    data = data_of(tmp_path, **options)
    model = CausalLM.for_data(data, name=str(tmp_path), pretrained=False).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)  # so that context matters
    (batch,) = data.train_dataloader()
    losses = []
    for alone in data_of(tmp_path, examples="pad", batch_size=1).train_dataloader():
        logits = model.network(alone["input_ids"]).logits[0, :-1]
        labels = alone["labels"][0, 1:]
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0])
    torch.testing.assert_close(model(batch).loss, torch.cat(losses).mean())


def test_what_a_model_cannot_take_is_refused(tmp_path):
    CONFIGS["gpt2"].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"datamodule\.seq_len=63"):
        CausalLM.for_data(data_of(tmp_path, seq_len=64), name=str(tmp_path), pretrained=False)
    with pytest.raises(ValueError, match="has 300 tokens"):
        CausalLM.for_data(data_of(tmp_path, vocab_size=301), name=str(tmp_path), pretrained=False)
    transformers.BloomConfig(**SHARED, hidden_size=32, n_layer=1, n_head=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="packed examples would see each other"):
        CausalLM.for_data(data_of(tmp_path), name=str(tmp_path), pretrained=False)


def test_the_experiment_goes_from_json_lines_to_a_model(tmp_path, in_tmp_path):
    save_tokenizer(tmp_path / "tiny")
    transformers.GPT2LMHeadModel(CONFIGS["gpt2"]).save_pretrained(tmp_path / "tiny")
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n}? say", "response": " yes"} for n in range(200)])
    overrides = "experiment=finetune prepare.source=a.jsonl model.name=tiny model.lr=0.01 datamodule.seq_len=31"
    assert train(*overrides.split()) == 0
    losses = logged("val/loss")
    assert losses[-1] < min(losses[0], 0.5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    written = exported.generate(torch.tensor([tokenizer.encode("7? say")]), max_new_tokens=5)
    assert tokenizer.decode(written[0]) == "7? say yes<|end|>"


def test_the_experiment_finds_chats_and_its_errors_name_overrides(in_tmp_path):
    chats = write_jsonl("a.jsonl", [{"messages": [{"role": "assistant", "content": "yes"}]}])
    save_tokenizer("chat", UNMARKED)
    finetune.write("a.h5", chats, "chat")
    dataset = LanguageModelDataset("a.h5", examples="pad", batch_format="hf")
    assert dataset.decode(dataset[0]["labels"]) == "yes<|end|>"
    with pytest.raises(ValueError, match=r"^prepare\.messages_key needs a chat template[^-]*instruction-tuned[^-]*$"):
        finetune.write("a.h5", chats, "bytes")
    with pytest.raises(DataError, match=r"Set prepare\.prompt_key to one of 'messages'"):
        finetune.write("a.h5", chats, "chat", response_key="a")
