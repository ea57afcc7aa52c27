"""Tiny tokenizers and files of examples."""

import json
from pathlib import Path

import tokenizers

_TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message.role + '\n' }}"
    "{% if message.role == 'assistant' %}OPEN{{ message.content + '<|end|>' }}CLOSE"
    "{% else %}{{ message.content + '<|end|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
MARKED = _TEMPLATE.replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}")
UNMARKED = _TEMPLATE.replace("OPEN", "").replace("CLOSE", "")


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def save_tokenizer(folder, template=None):
    from transformers import PreTrainedTokenizerFast

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|end|>", "<|start|>"], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["say yes", "user", "assistant"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer
