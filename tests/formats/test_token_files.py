"""Raw, llm.c, Megatron and text files and their vocabularies: clean, as people save them, and damaged."""

import json
import random
import struct

import numpy as np
import pytest
from support import write_h5
from support.cases import slow
from support.memory import allocating_less_than

from batchloom import DataError, LanguageModelDataModule, LanguageModelDataset, Loader
from batchloom.cli.main import main

TOKENS = np.arange(41) * 700 + 5


def raw(folder, tokens=TOKENS, dtype="<u2", name="a.bin"):
    tokens.astype(dtype).tofile(folder / name)
    return folder / name


def llmc(folder, tokens=TOKENS, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    (folder / "a.bin").write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())
    return folder / "a.bin"


def megatron(folder, tokens=TOKENS, code=8, dtype="<u2", modes=False):
    lengths = np.array([10, 1, len(tokens) - 11], "<i4")
    pointers = np.array([0, 10, 11], "<i8") * np.dtype(dtype).itemsize
    tables = lengths.tobytes() + pointers.tobytes() + np.arange(4, dtype="<i8").tobytes() + bytes(3 if modes else 0)
    (folder / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4) + tables)
    return raw(folder, tokens, dtype)


def litgpt(folder, tokens=TOKENS, code=8, dtype="<u2"):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, code, len(tokens))
    return holding(folder / "a.bin", header + tokens.astype(dtype).tobytes())


def fairseq(folder, code=8, dtype="<u2"):
    tables = np.array([10, 31], "<i4").tobytes() + (np.array([0, 10], "<i8") * np.dtype(dtype).itemsize).tobytes()
    (folder / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, 2) + tables)
    return raw(folder, TOKENS, dtype)


def lazy(folder, documents=(0, 1, 2)):
    """The older index. Without documents it is fairseq's, which stores ids plus 1."""
    counted = [len(documents)] if documents else []
    numbers = [1, 4, 4, 2, 2, *counted, 0, 1, 2, 0, 10, 41, 10, 31, *documents]
    (folder / "a.idx").write_bytes(b"TNTIDX\0\0" + np.array(numbers, "<i8").tobytes())
    return raw(folder, TOKENS if documents else TOKENS + 1, "<i4")


def litdata(folder):
    return raw(folder, np.array([2, 16, 24, 32, 5, 6, 7, 8]), "<u4")


def read(source, **options):
    """Every token of the source."""
    with LanguageModelDataset(source, 1, **options) as dataset:
        samples = dataset.__getitems__(range(len(dataset)))
    return [int(samples[0]["inputs"][0]), *(int(sample["targets"][0]) for sample in samples)]


@pytest.mark.parametrize("dtype", ["uint16", "int32", ">u2", np.uint32])
def test_raw(tmp_path, dtype):
    assert read(raw(tmp_path, dtype=dtype), dtype=dtype) == TOKENS.tolist()


def test_raw_tokens_may_look_like_a_pickle(tmp_path):
    assert read(raw(tmp_path, np.array([640, 1]), name="tokens"), dtype="uint16") == [640, 1]


@pytest.mark.parametrize("dtype", [None, "uint8"])
def test_a_header_gives_the_type_whatever_dtype_says(tmp_path, dtype):
    assert read(llmc(tmp_path), dtype=dtype) == TOKENS.tolist()
    assert read(llmc(tmp_path, TOKENS * 4, 20240801, 7, "<u4"), dtype=dtype) == (TOKENS * 4).tolist()
    assert read(megatron(tmp_path, TOKENS * 4, 4, "<i4", modes=True), dtype=dtype) == (TOKENS * 4).tolist()


OTHER_TRAINERS = {
    "litgpt": litgpt,
    "litgpt_int32": lambda folder: litgpt(folder, code=4, dtype="<i4"),
    "fairseq": fairseq,
    "fairseq_uint32": lambda folder: fairseq(folder, 9, "<u4"),
    "megatron_lazy": lazy,
    "deepspeed_uint16": lambda folder: megatron(folder, code=6),
    "deepspeed_uint64": lambda folder: megatron(folder, code=8, dtype="<u8"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [None, "uint8"])
@pytest.mark.parametrize("write", OTHER_TRAINERS.values(), ids=OTHER_TRAINERS)
def test_other_trainers_files(tmp_path, write, dtype):
    assert read(write(tmp_path), dtype=dtype) == TOKENS.tolist()


def test_what_an_index_leaves_open_is_said(tmp_path):
    with pytest.warns(UserWarning, match="fairseq.*one_based=True"):
        read(lazy(tmp_path, documents=()))
    assert read(tmp_path / "a.bin", one_based=True) == TOKENS.tolist()
    assert read(megatron(tmp_path, code=7, dtype="<u4"), dtype="uint32") == TOKENS.tolist()
    (tmp_path / "a.idx").write_bytes(np.array([0, 10, 41]).tobytes())
    with pytest.raises(DataError, match=r"a\.idx is of no known kind.*Set `dtype`"):
        read(tmp_path / "a.bin")
    with pytest.warns(UserWarning, match=r"a\.idx is of no known kind"):
        assert read(tmp_path / "a.bin", dtype="uint32") == TOKENS.tolist()


def test_dolma_has_no_header(tmp_path):
    path = raw(tmp_path, name="part-0.npy")
    assert read(path, dtype="uint16") == read(tmp_path, dtype="uint16") == TOKENS.tolist()
    assert main(["check", str(path), "dtype=uint16"]) == 0


def test_check_finds_every_id_outside_the_vocabulary(tmp_path, capsys):
    path = write_h5(tmp_path / "a.h5", train=[1, 9, 2, 8, 8], train_mask=[20] * 5, val=[1, 2, 8])
    assert main(["check", path, "vocab_size=10"]) == 0
    assert main(["check", path, "vocab_size=9", "one_based=true"]) == 0
    capsys.readouterr()
    assert main(["check", path, "vocab_size=8", "--json"]) == 1
    faults = json.loads(capsys.readouterr().out)["faults"]
    assert {fault["field"]: fault["rows"] for fault in faults} == {"train": [[1, 1], [3, 4]], "val": [[2, 2]]}


def test_tokens_in_no_window_are_reported(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5120).reshape(10, 512))
    with pytest.warns(UserWarning, match="2,550 of 5,120 tokens.*seq_len=511"):
        LanguageModelDataset(tmp_path / "a.npy", 256)
    for number in range(9):
        raw(tmp_path, name=f"{number}.bin")
    with pytest.warns(UserWarning, match="90 of 369 tokens.*crosses a file"):
        LanguageModelDataset(tmp_path / "*.bin", 30, dtype="uint16")


def test_locate_says_that_a_random_offset_moves_windows(tmp_path):
    with pytest.warns(UserWarning, match="offset='random'"):
        assert LanguageModelDataset(llmc(tmp_path), 4, offset="random").locate(2).row == 8


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "a", "a.*", "."])
def test_a_megatron_pair_is_read_once_by_any_name(tmp_path, name):
    megatron(tmp_path)
    assert read(tmp_path / name) == TOKENS.tolist()


def test_a_folder_gives_its_token_files_only(tmp_path):
    raw(tmp_path, TOKENS[:2], name="10.bin")
    raw(tmp_path, TOKENS[2:4], name="9.bin")
    for name in ("meta.pkl", "prepare.py", "readme.md", "tokenizer.model"):
        (tmp_path / name).write_bytes(b"12345678")
    assert read(tmp_path, dtype="uint16") == TOKENS[[2, 3, 1]].tolist()
    (tmp_path / "input.txt").write_text("To be")
    with pytest.raises(DataError, match=r"input\.txt: it is text.*9\.bin holds token ids"):
        read(tmp_path, dtype="uint16")


@pytest.mark.parametrize("name", ["a.txt", "enwik8", "a.py"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_bytes(tmp_path, name, encoding):
    text = "# Café\nsee a.bin\n.\nfor more\n"
    (tmp_path / name).write_text(text, encoding)
    assert bytes(read(tmp_path / name, one_based="auto")) == text.encode()
    dataset = LanguageModelDataset(tmp_path / name, 8)
    assert (dataset.vocab_size, dataset.decode(dataset[0]["inputs"])) == (256, "# Café\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_files_is_no_corpus(tmp_path, encoding):
    llmc(tmp_path)
    (tmp_path / "list.txt").write_text('# shards\r\n\r\n"a.bin"  # first\r\n', encoding)
    assert read(tmp_path / "list.txt") == TOKENS.tolist()
    (tmp_path / "a.bin").unlink()
    with pytest.raises(DataError, match=r"list\.txt, line 3"):
        read(tmp_path / "list.txt")


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])
    return path


def holding(path, data):
    path.write_bytes(data)
    return path


BAD_FILES = {
    "no_dtype": (raw, {}, "no header.*Set `dtype`"),
    "odd_size": (lambda folder: cut(raw(folder), 1), {"dtype": "uint16"}, "81 bytes, is no multiple of the 2 bytes"),
    "no_mask": (raw, {"dtype": "uint16", "mask": True}, "no mask"),
    "empty": (lambda folder: holding(folder / "a.bin", b""), {"dtype": "uint16"}, "has 0 tokens"),
    "lfs": (lambda folder: holding(folder / "a.bin", b"version https://git-lfs.x"), {"dtype": "uint8"}, "git lfs pull"),
    "llmc_cut": (lambda folder: cut(llmc(folder), 2), {"dtype": "uint16"}, "claims 41 tokens.*truncated"),
    "llmc_version": (lambda folder: llmc(folder, version=2), {}, "version 2"),
    "llmc_questions": (lambda folder: llmc(folder, magic=20240522), {}, "multiple-choice"),
    "megatron_cut": (lambda folder: cut(megatron(folder), 2), {}, "describes 82 bytes.*has 80"),
    "megatron_floats": (lambda folder: megatron(folder, code=7, dtype="<f4"), {}, "floats"),
    "litgpt_cut": (lambda folder: cut(litgpt(folder), 2), {"dtype": "uint16"}, "lit-gpt header claims 41"),
    "litgpt_floats": (lambda folder: litgpt(folder, code=6, dtype="<f4"), {}, "lit-gpt header .* type code 6"),
    "litdata": (litdata, {"dtype": "uint32"}, "LitData"),
    "dolma_no_dtype": (lambda folder: raw(folder, name="a.npy"), {}, "Dolma.*`dtype`"),
    "npy_no_magic": (
        lambda folder: holding(folder / "a.npy", b"xNUMPY{'descr': "),
        {"dtype": "uint8"},
        "header is damaged",
    ),
    "arrow": (lambda folder: raw(folder, name="a.arrow"), {"dtype": "uint16"}, "Arrow"),
    "utf_16": (lambda folder: holding(folder / "a.txt", "To be".encode("utf-16")), {}, "UTF-16"),
    "json_lines": (lambda folder: holding(folder / "a.jsonl", b'{"text": "a"}'), {}, "batchloom tokenize"),
}


@pytest.mark.parametrize(("write", "options", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files_are_named(tmp_path, write, options, cause):
    path = write(tmp_path)
    with pytest.raises(DataError, match=f"{path.name}: .*{cause}"):
        read(path, **options)


TORCH_RNN = {"token_to_idx": {"a": 1, "[195]": 2, "[169]": 3}, "idx_to_token": {"3": "[169]", "1": "a", "2": "[195]"}}
PYTORCH_RNN = {"idx_to_token": ["z", "a", [195], [169]]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("vocabulary", "size", "first"), [(TORCH_RNN, 3, 0), (PYTORCH_RNN, 4, 1)])
def test_a_vocabulary_says_where_ids_start(tmp_path, encoding, vocabulary, size, first):
    path = write_h5(tmp_path / "a.h5", train=[1, 2, 3, 1])
    (tmp_path / "a.json").write_text(json.dumps(vocabulary, indent=1), encoding, newline="\r\n")
    dataset = LanguageModelDataset(path, 3, one_based="auto")
    assert (dataset.vocab_size, dataset[0]["inputs"][0], dataset.decode(dataset[0]["inputs"])) == (size, first, "aé")
    assert LanguageModelDataset(path, 3).vocab_size == 4


def test_json_about_something_else_is_passed_over(tmp_path):
    (tmp_path / "a.json").write_text('{"text": "a"}\n{"text": "b"}\n')
    assert LanguageModelDataset(llmc(tmp_path), 4).vocab_size == TOKENS.max() + 1


def test_splits_with_different_vocabularies_are_refused(tmp_path):
    for name, tokens in {"a": "xy", "b": "yx"}.items():
        write_h5(tmp_path / f"{name}.h5", ids=[0, 1, 0])
        (tmp_path / f"{name}.json").write_text(json.dumps({"idx_to_token": list(tokens)}))
    with pytest.raises(DataError, match=r"json: its vocabulary differs from that of .*json"):
        LanguageModelDataModule(tmp_path / "a.h5", tmp_path / "b.h5", seq_len=2).setup("fit")


def damaged(rng, data, header):
    """`data` with its first `header` bytes spoilt, or with another length."""
    data = bytearray(data)
    at = rng.randrange(header)
    match rng.randrange(5):
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            data[at] = rng.randrange(256)
        case 2:
            for place in range(at, min(header, at + rng.choice([2, 4, 8]))):
                data[place] = rng.choice([0, 127, 255, 255])
        case 3:
            del data[rng.randrange(len(data)) :]
        case 4:
            data[at:at] = rng.randbytes(rng.randint(1, 16))
    return bytes(data)


@pytest.mark.parametrize(
    ("write", "name", "header"),
    [
        pytest.param(llmc, "a.bin", 16, id="llmc"),
        slow(litgpt, "a.bin", 24, id="litgpt"),
        pytest.param(megatron, "a.idx", 102, id="megatron"),
        slow(lazy, "a.idx", 144, id="megatron_lazy"),
    ],
)
def test_fuzzed_headers_give_the_right_tokens_or_a_data_error(tmp_path, write, name, header):
    source = write(tmp_path)
    rng = random.Random(0)
    refused = 0
    clean = (tmp_path / name).read_bytes()
    with allocating_less_than(2**23):
        for _ in range(300):
            (tmp_path / name).write_bytes(damaged(rng, clean, header))
            try:
                assert read(source) == TOKENS.tolist()
            except DataError as error:
                assert name in str(error)
                refused += 1
    assert 100 < refused < 300


def test_fuzzed_vocabularies_give_the_right_tokens_or_a_data_error(tmp_path):
    source = raw(tmp_path, np.array([1, 2, 3, 1]))
    rng = random.Random(0)
    refused = 0
    odd = [None, True, -1, 1.5, 10**30, float("nan"), "", "\ud800", [], {}, [[]], [256], {"x": 1}, {"2": "a"}, [None]]
    texts = [json.dumps({key: value}) for key in (*TORCH_RNN, "vocab_size") for value in odd]
    texts += [json.dumps({key: {"1": value}}) for key in TORCH_RNN for value in odd]
    texts += ['{"idx_to_token":' + "[" * 10**5, '{"vocab_size":' + "9" * 10**4 + "}", '["vocab_size"]']
    clean = json.dumps(TORCH_RNN).encode()
    with allocating_less_than(2**23):
        for data in [*map(str.encode, texts), *(damaged(rng, clean, len(clean)) for _ in range(300))]:
            (tmp_path / "a.json").write_bytes(data)
            try:
                assert read(source, dtype="uint16", one_based="auto") == [0, 1, 2, 0]
            except DataError:
                refused += 1
    assert refused > 200


def test_a_sparse_200_gb_file_gives_shuffled_batches_within_the_limit(tmp_path):
    with open(tmp_path / "a.bin", "wb") as stream:
        stream.truncate(200 * 10**9)
    try:
        with allocating_less_than(256 * 2**20):
            dataset = LanguageModelDataset(tmp_path / "a.bin", 1024, dtype="uint16")
            with Loader(dataset, memory_limit="256MiB", return_index=True) as loader:
                batch = next(iter(loader))
    finally:
        (tmp_path / "a.bin").unlink()
    assert len(dataset) == (10**11 - 1) // 1024
    assert batch["inputs"].shape == (32, 1024)
    assert batch["index"].max() - batch["index"].min() > len(dataset) // 2
