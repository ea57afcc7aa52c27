"""`batchloom tokenize` on text and JSON lines, with its own tokenizers and Hugging Face's."""

import bz2
import gzip
import io
import json
import lzma
import random
import re

import h5py
import numcodecs
import numpy as np
import pyarrow
import pytest
import tokenizers
from support import PUBLIC_DATA, needs_public_data
from support.memory import allocating_less_than

from batchloom import DataError, LanguageModelDataset
from batchloom.cli.main import main
from batchloom.tokenizing import inputs

TEXT = "First Citizen:\nBefore we proceed  any further, café 𝄞, hear me speak.\n\n  All:\nSpeak, speak.\n" * 9
HUB_NAME = "distilbert/distilgpt2"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, tmp_path):
    """So that characters, line ends and words are cut everywhere."""
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 7)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_pieces(monkeypatch):
    monkeypatch.setattr(inputs, "_PIECE_BYTES", 2**16)


@pytest.fixture
def gpt2(monkeypatch):
    """Fetches the tokenizer's files and then goes offline, so that a fault of the network can only skip a test."""
    import huggingface_hub

    public = {"endpoint": "https://huggingface.co", "token": False}  # conftest.py points the default to the loopback
    try:
        path = huggingface_hub.hf_hub_download(HUB_NAME, "tokenizer.json", **public)
        for name in ("tokenizer_config.json", "config.json"):
            huggingface_hub.hf_hub_download(HUB_NAME, name, **public)
    except Exception as error:
        pytest.skip(f"{HUB_NAME} cannot be fetched: {error}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tokenizers.Tokenizer.from_file(path)


def write(name, data):
    with open(name, "wb") as stream:
        stream.write(data.encode() if isinstance(data, str) else data)
    return name


def tokenize(*arguments):
    assert main(["tokenize", *map(str, arguments), "-o", "out.h5", "--force", "--quiet"]) == 0
    with h5py.File("out.h5") as file:
        return np.concatenate([file[split] for split in ("train", "val", "test")]).tolist()


def decoded(ids):
    return LanguageModelDataset("out.h5", 1).decode(ids)


def test_characters_are_numbered_as_they_appear_and_split_in_order(capsys):
    assert main(["tokenize", write("a.txt", "abcabdabéf"), "--val", "0.25"]) == 0
    with h5py.File("a.h5") as file:
        assert {name: array[:].tolist() for name, array in file.items()} == {
            "train": [0, 1, 2, 0, 1, 3, 0],
            "val": [1, 4],
            "test": [5],
        }
    out, progress = capsys.readouterr()
    assert "vocab_size=6" in out
    assert "100%" in progress


def test_many_characters_get_a_wider_type():
    text = "".join(map(chr, range(1000, 1300)))
    assert tokenize(write("a.txt", text)) == list(range(300))


zstd = numcodecs.Zstd().encode
SAVED_AS = {
    "clean": (TEXT.encode(), []),
    "mark": (TEXT.encode("utf-8-sig"), []),
    "windows": (TEXT.replace("\n", "\r\n").encode(), []),
    "old_mac": (TEXT.replace("\n", "\r").encode(), []),
    "utf_16": (TEXT.replace("\n", "\r\n").encode("utf-16"), []),
    "utf_32": (TEXT.encode("utf-32"), []),
    "named": (TEXT.encode("utf-16-be"), ["--encoding", "utf-16-be"]),
    "gzip": (gzip.compress(TEXT.encode()), []),
    "zstd_frames": (zstd(TEXT[:50].encode()) + zstd(TEXT[50:].encode()), []),
    "bzip2": (bz2.compress(TEXT.encode()), []),
    "xz": (lzma.compress(TEXT.encode()), []),
}


@pytest.mark.parametrize(("data", "flags"), SAVED_AS.values(), ids=SAVED_AS)
def test_text_as_people_save_it(data, flags):
    assert decoded(tokenize(write("a.txt", data), *flags)) == TEXT
    ids = tokenize("a.txt", "--tokenizer", "bytes", *flags)
    assert bytes(ids) == TEXT.encode()
    assert decoded(ids) == TEXT


def test_a_stray_zero_byte_is_kept():
    assert tokenize(write("a.txt", "some text\0"), "--tokenizer", "bytes")[-2:] == [116, 0]


def test_documents_end_in_an_id_of_their_own():
    write(
        "a.jsonl",
        '\ufeff{"text": "ab", "body": "x"}\r\n\r\n{"text": null, "body": ""}\n{"text": "\u2028", "body": "y"}',
    )
    assert decoded(tokenize("a.jsonl")) == "ab<|endoftext|>\u2028<|endoftext|>"
    assert tokenize("a.jsonl", "--key", "body", "--tokenizer", "bytes") == [120, 256, 121, 256]
    write("10.txt", "b")
    write("9.txt", "a")
    assert tokenize("*.txt", "--tokenizer", "bytes") == [97, 256, 98, 256]


RECORDS = [{"text": f'é {n} "], {{\n', "n": [-1.5e30, None, True]} for n in range(300)]


def arrow(new_writer):
    table = pyarrow.Table.from_pylist([record | {"n": 0} for record in RECORDS])
    stream = io.BytesIO()
    with new_writer(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=270)
    return stream.getvalue()


RECORD_FILES = {
    "line.json": json.dumps(RECORDS),
    "indented.JSON": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.json": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "a.json.zst": zstd(json.dumps(RECORDS).encode()),
    "stream.arrow": arrow(pyarrow.ipc.new_stream),
    "file": arrow(pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("name", RECORD_FILES)
def test_records_of_every_kind(name):
    ids = tokenize(write(name, RECORD_FILES[name]), "--tokenizer", "bytes")
    assert ids == [id for record in RECORDS for id in (*record["text"].encode(), 256)]


MISTAKES = {
    "cut_zstd": ("a.txt.zst", zstd(TEXT.encode())[:-9], [], "a.txt.zst: it cannot be read"),
    "cut_array": ("a.json", b'[{"text": "a"},\n{"text": "b"}', [], "line 2: its array has no end"),
    "bad_item": ("a.json", b'[{"text": "a"}, {"text":\n b}]', [], r"line 1, item 1: it is not JSON \(.* line 2"),
    "cut_arrow": ("a.arrow", RECORD_FILES["stream.arrow"][:-99], [], "cannot be read as Arrow from row 270"),
    "binary": ("a.txt", b"\x89HDF\r\n\x1a\n", [], "starts as HDF5 does"),
    "latin_1": ("a.txt", b"one\r\ntwo\r\nthree\r\ncaf\xe9 au lait", [], "a.txt, line 4: it is not UTF-8.*--encoding"),
    "cut_character": ("a.txt", "a\né".encode()[:-1], [], "line 2: it is not UTF-8"),
    "cut_utf_16": ("a.txt", "\ufeffone\r\ntwo\rthree".encode("utf-16-be")[:-1], [], "line 3: it is not UTF-16"),
    "utf_16_needs_its_mark": ("a.txt", b"a\0", ["--encoding", "utf-16"], "line 1: it is not UTF-16"),
    "bare_utf_16": ("a.txt", "abc".encode("utf-16-le"), [], "line 1.*--encoding"),
    "empty": ("a.txt", b"", [], "no text"),
    "cut_gzip": ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], [], "a.txt.gz: it cannot be read"),
    "not_json": ("a.jsonl", b'{"text": "a"}\n{"text"\n', [], "line 2: it is not JSON"),
    "no_object": ("a.jsonl", b"[1]", [], "line 1, item 0: it is no JSON object"),
    "other_key": ("a.jsonl", b'{"body": "a"}', [], "--key to one of 'body'"),
    "no_text": ("a.jsonl", b'{"text": ["a"]}', [], "holds list, not text"),
    "surrogate": ("a.jsonl", b'{"text": "\\ud83d"}', [], "line 1.*surrogate"),
    "encoding": ("a.txt", b"a", ["--encoding", "utf-9"], "'utf-9' is unknown"),
    "fractions": ("a.txt", b"a", ["--val", "0.95"], "leave something to train on"),
    "tokenizer": ("a.txt", b"a", ["--tokenizer", "a.txt"], "not a tokenizer"),
    "over_the_input": ("a.txt", b"a", ["-o", "a.txt"], "is an input"),
}


@pytest.mark.parametrize(("name", "data", "flags", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named_and_spoils_no_file(tmp_path, name, data, flags, cause):
    with pytest.raises((DataError, ValueError), match=cause):
        main(["tokenize", write(name, data), "-o", write("old.h5", "old"), "--force", "--traceback", *flags])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: data, "old.h5": b"old"}


def test_a_file_is_replaced_only_on_request(capsys):
    assert main(["tokenize", write("a.txt", "a"), "-o", write("a.h5", "old")]) == 2
    assert "--force" in capsys.readouterr().err


def test_fuzzed_json_lines_give_what_json_reads_or_one_message():
    rng = random.Random(0)
    clean = '{"text": "café"}\n{"id": 1, "text": "\\u00e9\\n"}\n'.encode()
    passed = 0
    for _ in range(100):
        data = bytearray(clean)
        data[rng.randrange(len(data))] = rng.randrange(256)
        if main(["tokenize", write("a.jsonl", data), "--tokenizer", "bytes", "--quiet", "--force"]) == 0:
            records = json.loads(b"[" + re.sub(rb"}\s*{", b"},{", bytes(data).rstrip(b"\x1a")) + b"]")
            texts = [record["text"].encode() for record in records]
            assert tokenize("a.jsonl", "--tokenizer", "bytes") == [id for text in texts for id in (*text, 256)]
            passed += 1
    assert 0 < passed < 100


@pytest.mark.usefixtures("real_pieces")
def test_memory_does_not_grow_with_the_text():
    write("a.txt", "one long line " * 3_000_000)
    with allocating_less_than(20_000_000):
        assert main(["tokenize", "a.txt", "--quiet"]) == 0
    assert len(LanguageModelDataset("a.h5", 1, split="val")) == 4_200_000 - 1


def test_a_newer_format_is_refused():
    tokenize(write("a.txt", TEXT))
    with h5py.File("out.h5", "a") as file:
        file.attrs["batchloom_format"] = 2
    with pytest.raises(DataError, match="format version 2"):
        LanguageModelDataset("out.h5")


@needs_public_data
@pytest.mark.usefixtures("real_pieces")
def test_shakespeare_comes_out_as_pytorch_rnn_writes_it():
    tokenize(PUBLIC_DATA / "text" / "tiny-shakespeare.txt")
    with h5py.File("out.h5") as ours, h5py.File(PUBLIC_DATA / "text" / "tiny-shakespeare-zero-based.h5") as theirs:
        assert all(np.array_equal(ours[split], theirs[split]) for split in ("train", "val", "test"))


def test_a_tokenizer_from_the_hub(gpt2):
    ids = tokenize(write("a.txt", TEXT), "--tokenizer", HUB_NAME)
    assert ids == gpt2.encode(TEXT).ids
    assert (LanguageModelDataset("out.h5").vocab_size, decoded(ids)) == (50257, TEXT)
    write("a.jsonl", '{"text": "Hello world"}\n' * 2)
    assert tokenize("a.jsonl", "--tokenizer", HUB_NAME) == [15496, 995, 50256] * 2


def test_a_local_tokenizer_that_marks_the_start_and_truncates(capsys):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.normalizers
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    words = TEXT.split()
    tokenizer.train_from_iterator(words, tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    text = " ".join(words)
    expected = tokenizer.encode(text).ids
    tokenizer.enable_truncation(3)
    tokenizer.save("tokenizer.json")
    assert tokenize(write("a.txt", text), "--tokenizer", "tokenizer.json") == expected
    assert main(["tokenize", "a.txt", "a.txt", "-o", "b.h5", "--tokenizer", "."]) == 2
    assert "--eos-token" in capsys.readouterr().err
    write("tokenizer_config.json", '{"eos_token": {"content": "</s>"}}')
    assert tokenize("a.txt", "a.txt", "--tokenizer", ".") == [*expected, 0] * 2
