"""`batchloom tokenize` on pairs and chats, and the command that it prints."""

import shlex
from itertools import pairwise
from pathlib import Path

import h5py
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from support.cases import slow
from support.language import MARKED, UNMARKED, save_tokenizer, write_jsonl
from support.memory import allocating_less_than

from batchloom.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PAIRS = [{"q": f"What is {n} + {n}? ", "a": f"It is {2 * n}, café."} for n in range(20)]
PAIR_KEYS = ["--prompt-key", "q", "--response-key", "a"]
TURNS = [("system", "Be brief."), ("user", "yes"), ("assistant", "yes"), ("user", "Sure?"), ("assistant", "Oui, é.")]
CHAT = [{"role": role, "content": content} for role, content in TURNS]


def write_parquet(name, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), name, row_group_size=7)
    return name


def tokenize(*arguments):
    """The ids and the mask of each example, in all splits."""
    assert main(["tokenize", *arguments, "-o", "out.h5", "--force", "--quiet", "--traceback"]) == 0
    with h5py.File("out.h5") as file:
        return [
            (file[split][start:stop].tolist(), file[f"{split}_mask"][start:stop].tolist())
            for split in ("train", "val", "test")
            for start, stop in pairwise(file[f"{split}_offsets"])
        ]


def learnt(ids, mask):
    return [token for token, kept in zip(ids, mask, strict=True) if kept]


@pytest.mark.parametrize(("write", "name"), [(write_jsonl, "a.jsonl"), (write_parquet, "a.parquet")])
def test_the_mask_covers_the_response_and_its_end(write, name, capsys):
    examples = tokenize(write(name, PAIRS), *PAIR_KEYS, "--tokenizer", "bytes")
    assert [ids for ids, _ in examples] == [[*(pair["q"] + pair["a"]).encode(), 256] for pair in PAIRS]
    assert [learnt(*example) for example in examples] == [[*pair["a"].encode(), 256] for pair in PAIRS]
    assert "Examples: train 16, val 2, test 2" in capsys.readouterr().out


def test_parquet_documents():
    assert main(["tokenize", write_parquet("a.parquet", [{"text": "ab"}, {"text": None}]), "--tokenizer", "bytes"]) == 0
    with h5py.File("a.h5") as file:
        assert file["train"][:].tolist() == [97, 98, 256]


def test_a_prompt_keeps_the_ids_that_it_has_alone():
    tokenizer = save_tokenizer("tokenizer")
    ((ids, mask),) = tokenize(
        write_jsonl("a.jsonl", [{"q": "say ", "a": "yes"}]), *PAIR_KEYS, "--tokenizer", "tokenizer"
    )
    assert tokenizer.encode("say yes") != tokenizer.encode("say ") + tokenizer.encode("yes")
    assert ids == [*tokenizer.encode("say "), *tokenizer.encode("yes"), tokenizer.eos_token_id]
    assert tokenizer.decode(learnt(ids, mask)) == "yes<|end|>"


@pytest.mark.parametrize("prompt", ["say", "say "])
def test_a_tokenizer_that_marks_the_start_puts_nothing_between(prompt):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.train_from_iterator(["say yes"], tokenizers.trainers.BpeTrainer(special_tokens=["</s>"]))
    tokenizer.save("tokenizer.json")
    source = write_jsonl("a.jsonl", [{"q": prompt, "a": "yes"}])
    ((ids, mask),) = tokenize(source, *PAIR_KEYS, "--tokenizer", "tokenizer.json", "--eos-token", "</s>")
    assert tokenizer.decode(ids) == prompt + "yes"
    assert tokenizer.decode(learnt(ids, mask)) == "yes"


@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["marked", "unmarked"])
@pytest.mark.parametrize(("write", "name"), [(write_jsonl, "a.jsonl"), (write_parquet, "a.parquet")])
def test_chats_have_the_assistant_mask_of_transformers(template, write, name):
    chats = [CHAT, CHAT[1:3], CHAT[:4], CHAT[2:]]
    tokenizer = save_tokenizer("tokenizer", template)
    examples = tokenize(write(name, [{"m": chat} for chat in chats]), "--messages-key", "m", "--tokenizer", "tokenizer")
    expected = tokenizer.apply_chat_template(chats, chat_template=MARKED, return_assistant_tokens_mask=True)
    assert examples == list(zip(expected["input_ids"], expected["assistant_masks"], strict=True))


def test_a_template_that_treats_the_last_turn_differently():
    tokenizer = save_tokenizer("tokenizer", UNMARKED + "{% if not add_generation_prompt %}THE END{% endif %}")
    (example,) = tokenize(write_jsonl("a.jsonl", [{"m": CHAT[:4]}]), "--messages-key", "m", "--tokenizer", "tokenizer")
    assert tokenizer.decode(learnt(*example)) == "yes<|end|>"


def test_the_usual_keys_need_no_flags_and_an_input_is_not_dropped(capsys):
    alpaca = write_jsonl("a.jsonl", [{"instruction": "Add.", "input": "1 1", "output": "2"}])
    expected = [([*b"Add.\n\n1 12", 256], [0] * 9 + [1, 1])]
    assert tokenize(alpaca, "--tokenizer", "bytes") == expected
    assert (
        tokenize(alpaca, "--tokenizer", "bytes", "--prompt-key", "instruction", "--response-key", "output") == expected
    )
    pairs = write_parquet("a.parquet", [{"prompt": "a", "completion": "b", "label": "kind"}])
    assert tokenize(pairs, "--tokenizer", "bytes") == [([97, 98, 256], [0, 1, 1])]
    assert capsys.readouterr().err.startswith("A pair has no place for 'label', which is left out")


def test_a_key_that_is_given_twice_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["tokenize", write_jsonl("a.jsonl", PAIRS), *PAIR_KEYS, "--response-key", "q"])
    assert "--response-key is given twice" in capsys.readouterr().err


def test_empty_responses_are_counted(capsys):
    source = write_jsonl("a.jsonl", [PAIRS[0], {"q": "?", "a": ""}, {"q": "?", "a": None}])
    assert len(tokenize(source, *PAIR_KEYS)) == 1
    assert "Skipped 2 with an empty response in 'a'. The first is a.jsonl, line 2." in capsys.readouterr().err


CHAT_KEYS = ["--messages-key", "m", "--tokenizer", "chat"]
MISTAKES = {
    "not_json": ('{"q": "a", "a": "b"}\n{"q"', PAIR_KEYS, "a.jsonl, line 2: it is not JSON"),
    "missing_key": ('{"q": "a", "b": "b"}', PAIR_KEYS, "line 1: it has no 'a'. Set --response-key to one of 'q', 'b'"),
    "only_empty": ('{"q": "a", "a": ""}', PAIR_KEYS, "no example to write. Skipped 1"),
    "half_a_pair": ("", PAIR_KEYS[:2], "go together"),
    "pairs_and_chats": ("", PAIR_KEYS + CHAT_KEYS, "Keep one"),
    "no_template": ("", [*CHAT_KEYS[:3], "plain"], "needs a chat template, and --tokenizer 'plain' has none"),
    "characters": ("", CHAT_KEYS[:2], "needs a chat template"),
    "no_role": ('{"m": [{"who": "gpt", "value": "a"}]}', CHAT_KEYS, "line 1: message 0 of 'm' lacks 'role'"),
    "no_list": ('{"m": "a"}', CHAT_KEYS, "'m' holds str"),
    "no_pair": ('{"instruction": "a", "output": "b", "history": [["c", "d"]]}', [], "no place for its 'history'"),
    "chat_as_pair": ('{"q": [{"role": "user"}], "a": "b"}', PAIR_KEYS, "For a chat, set --messages-key"),
    "not_parquet": ("PAR1\x15", PAIR_KEYS, "a.jsonl: it cannot be read as Parquet"),
}


@pytest.mark.parametrize(("text", "flags", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_and_leaves_no_file(tmp_path, capsys, text, flags, cause):
    save_tokenizer("chat", UNMARKED)
    save_tokenizer("plain")
    Path("a.jsonl").write_text(text)
    assert main(["tokenize", "a.jsonl", *flags]) == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"a.jsonl", "chat", "plain"}


@pytest.mark.slow
def test_memory_does_not_grow_with_the_examples():
    write_jsonl("a.jsonl", [{"q": "q" * 3000, "a": "a" * 1000}] * 7000)
    with allocating_less_than(20_000_000):
        assert main(["tokenize", "a.jsonl", *PAIR_KEYS, "--tokenizer", "bytes", "--quiet"]) == 0


NAMES = ["a.h5", "é (1), b=2.h5", 'it\'s "x".h5', "a\\", "${seed}.h5", "{split}[1].h5", "$(x) *.h5", "12", "???"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flags", [slow(["--key", "a"], id="documents"), pytest.param(PAIR_KEYS, id="pairs")])
def test_the_printed_command_finds_its_file(capsys, name, flags):
    assert main(["tokenize", write_jsonl("a.jsonl", PAIRS), "-o", name, *flags]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        data = instantiate(compose("batchloom_train", words[2:]).datamodule)
    data.setup()
    assert Path(data.val_dataloader().dataset._corpus.shards[0].tokens.file.path).name == name
