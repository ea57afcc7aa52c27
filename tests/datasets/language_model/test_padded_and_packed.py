"""Whole examples, padded and packed, from every kind of file that marks them."""

import json
import logging
import pickle
import struct
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from support import ROOT, write_h5
from support.cases import sweep
from support.language import write_jsonl
from support.processes import run_python

from batchloom import DataError, LanguageModelDataModule, LanguageModelDataset, Loader
from batchloom.cli.main import main
from batchloom.sampling import frozen
from batchloom.testing import check_dataset

EOS = 1
MODES = ["pad", "pack"]


def make_examples(count=120, longest=70, seed=0):
    """Each starts with 100 more than its number, and ends in EOS."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, longest + 1, count)
    return [(100 + at, *rng.integers(2, 100, length - 2).tolist(), EOS) for at, length in enumerate(lengths)]


EXAMPLES = make_examples()


def stream(folder, examples=EXAMPLES, name="a.h5", **storage):
    """Writes the examples end to end. Like the other writers here, it returns the arguments that open the file."""
    tokens = np.concatenate(examples).astype("u2")
    path = write_h5(folder / name, storage, train=tokens, train_mask=tokens % 3 > 0)
    return {"source": path, "eos_token_id": EOS}


def variable(folder, examples=EXAMPLES):
    with h5py.File(folder / "a.h5", "w") as file:
        tokens = file.create_dataset("train", (len(examples),), h5py.vlen_dtype("i4"))
        mask = file.create_dataset("train_mask", (len(examples),), h5py.vlen_dtype("u1"))
        for at, example in enumerate(examples):
            tokens[at] = np.array(example, "i4")
            mask[at] = (np.array(example) % 3 > 0).astype("u1")
    return {"source": folder / "a.h5"}


def megatron(folder):
    """Each document is two sequences."""
    lengths = np.array([size for example in EXAMPLES for size in (1, len(example) - 1)], "<i4")
    documents = np.arange(0, len(lengths) + 1, 2)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(documents))
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    (folder / "a.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + documents.tobytes())
    np.concatenate(EXAMPLES).astype("<u2").tofile(folder / "a.bin")
    return {"source": folder / "a.bin"}


def two_files(folder):
    paths = [stream(folder, part, f"{at}.h5")["source"] for at, part in enumerate([EXAMPLES[:50], EXAMPLES[50:]])]
    return {"source": paths, "eos_token_id": EOS}


def number_of(location):
    """The number of an example. The second of `two_files` starts with example 50."""
    return location.row + 50 if location.file.endswith("1.h5") else location.row


FILES = {
    "plain": stream,
    "gzip": lambda folder: stream(folder, compression="gzip", chunks=(100,)),
    "variable": variable,
    "megatron": megatron,
    "two_files": two_files,
}


def examples_in(batches, key="input_ids"):
    """The examples of padded or packed batches, without their padding."""
    found = []
    for batch in batches:
        documents = batch["document_ids"] if "document_ids" in batch else batch["attention_mask"] - 1
        for row, numbers in zip(batch[key], documents, strict=True):
            found += [tuple(row[numbers == number].tolist()) for number in range(numbers.max() + 1)]
    return found


def dataset_of(arguments, mode, seq_len=79, **options):
    return LanguageModelDataset(**{"batch_format": "hf"} | arguments | options, seq_len=seq_len, examples=mode)


def module_of(arguments, mode, seq_len=79, **options):
    arguments = dict(arguments)
    return LanguageModelDataModule(
        arguments.pop("source"), **arguments, seq_len=seq_len, examples=mode, batch_format="hf", **options
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", FILES.values(), ids=FILES)
def test_each_example_comes_once_and_whole(tmp_path, write, mode):
    dataset = pickle.loads(pickle.dumps(dataset_of(write(tmp_path), mode)))
    loader = Loader(dataset, batch_size=7, return_index=True)
    batches = list(loader)
    assert sorted(examples_in(batches)) == EXAMPLES
    assert len(batches) == len(loader)
    for batch in batches:
        assert batch["input_ids"].shape[1] == (80 if mode == "pack" else batch["attention_mask"].sum(1).max())
        locations = [location for index in batch["index"].tolist() for location in dataset.locate_examples(index)]
        numbers = [number_of(location) for location in locations]
        assert [EXAMPLES[number] for number in numbers] == examples_in([batch])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", [stream, variable])
def test_only_the_masked_tokens_are_labels(tmp_path, write, mode):
    arguments = write(tmp_path)
    hf, shifted = (
        list(Loader(dataset_of(arguments, mode, mask=True, batch_format=form), batch_size=9))
        for form in ("hf", "shifted")
    )
    for example, labels in zip(examples_in(hf), examples_in(hf, "labels"), strict=True):
        assert labels[1:] == tuple(token if token % 3 else -100 for token in example[1:])
        assert mode == "pad" or labels[0] == -100
    for ours, theirs in zip(shifted, hf, strict=True):
        assert (theirs["labels"][theirs["input_ids"] == 0] == -100).all()
        assert torch.equal(ours["targets"].where(ours["mask"] > 0, -100), theirs["labels"][:, 1:])
        assert torch.equal(ours["inputs"][ours["mask"] > 0], theirs["input_ids"][:, :-1][ours["mask"] > 0])


def test_a_packed_batch_in_full(tmp_path):
    dataset = dataset_of(stream(tmp_path, [(5, 6, 1), (7, 1), (8, 9, 9, 9, 9, 1)]), "pack", 5)
    (batch,) = Loader(dataset, shuffle=False)
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert {key: value if isinstance(value, int) else value.tolist() for key, value in batch.items()} == {
        "use_cache": False,
        "input_ids": [[5, 6, 1, 7, 1, 0], [8, 9, 9, 9, 9, 1]],
        "labels": [[-100, 6, 1, -100, 1, -100], [-100, 9, 9, 9, 9, 1]],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]],
        "document_ids": [[0, 0, 0, 1, 1, -1], [0] * 6],
        "cu_seq_lens_q": [0, 3, 5, 6, 12],
        "cu_seq_lens_k": [0, 3, 5, 6, 12],
        "max_length_q": 6,
        "max_length_k": 6,
    }
    with pytest.warns(UserWarning, match="examples='pack'"):
        assert dataset.locate(0).row == 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"sample_transform": dict}, id="sample_transform"),
        pytest.param({"transform": lambda batch: batch}, id="transform"),
    ],
)
def test_boundaries_of_windows_and_of_padded_examples(tmp_path, options):
    arguments = stream(tmp_path, [(5, 6, 1), (7, 1), (8, 9, 9, 1)])
    windows = LanguageModelDataset(**arguments, seq_len=4, cu_seqlens=True)
    assert next(iter(Loader(windows, shuffle=False, **options)))["cu_seq_lens_q"].tolist() == [0, 3, 4, 5, 8]
    padded = dataset_of(arguments, "pad", cu_seqlens=True)
    batch = next(iter(Loader(padded, batch_size=2, shuffle=False, **options)))
    assert batch["labels"].tolist() == [[5, 6, 1], [7, 1, -100]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5, 6]


def test_indexing_gives_one_example_and_torchs_loader_pads(tmp_path):
    dataset = dataset_of(stream(tmp_path), "pad")
    assert tuple(dataset[3]["input_ids"]) == EXAMPLES[3]
    assert examples_in(torch.utils.data.DataLoader(dataset, batch_size=8)) == EXAMPLES


@pytest.mark.parametrize("mode", MODES)
def test_the_order_promises_hold(tmp_path, mode):
    check_dataset(dataset_of(stream(tmp_path), mode))


@pytest.mark.parametrize("mode", MODES)
def test_overlong_examples(tmp_path, mode, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.batchloom"), "handlers", [caplog.handler])
    arguments = stream(tmp_path)
    long = [at for at, example in enumerate(EXAMPLES) if len(example) > 41]
    with pytest.raises(DataError, match=rf"a\.h5.*example {long[0]} has.*{len(long)} of 120.*`overlong`"):
        dataset_of(arguments, mode, 40)
    expected = {
        "drop": [example for example in EXAMPLES if len(example) <= 41],
        "truncate": [example[:41] for example in EXAMPLES],
    }
    for overlong, examples in expected.items():
        assert sorted(examples_in(Loader(dataset_of(arguments, mode, 40, overlong=overlong)))) == examples
        assert f"{len(long)} of 120 examples are longer" in caplog.messages[-1]
        assert "a.h5" in caplog.messages[-1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seq_len", [79, 200])
def test_fractions_are_the_last_examples_whatever_seq_len_is(tmp_path, mode, seq_len):
    data = module_of(stream(tmp_path), mode, seq_len, val=0.1, test=0.2)
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [sorted(examples_in(loader)) for loader in loaders] == [EXAMPLES[:84], EXAMPLES[84:96], EXAMPLES[96:]]
    data = module_of(two_files(tmp_path), mode, seq_len, val=0.5, split_by="file")
    parts = [sorted(examples_in(loader)) for loader in (data.train_dataloader(), data.val_dataloader())]
    assert sorted(parts) == [EXAMPLES[:50], EXAMPLES[50:]]


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_repeats_whole_examples(tmp_path, mode):
    arguments = two_files(tmp_path)
    arguments["source"][0] = {"path": arguments["source"][0], "weight": 2}
    assert Counter(examples_in(Loader(dataset_of(arguments, mode)))) == Counter(EXAMPLES + EXAMPLES[:50])


@pytest.mark.parametrize("mode", MODES)
def test_a_resume_on_other_ranks_gives_the_rest(tmp_path, mode):
    dataset = dataset_of(stream(tmp_path), mode)
    loader = Loader(dataset, global_batch_size=6)
    batches = iter(loader)
    seen = examples_in([next(batches), next(batches)])
    for rank in range(2):
        resumed = Loader(dataset, global_batch_size=6, rank=rank, world_size=2)
        resumed.load_state_dict(loader.state_dict())
        seen += examples_in(resumed)
    assert sorted(set(seen)) == EXAMPLES
    assert len(seen) == len(EXAMPLES) or len(dataset) % 6 == 1  # then one rank repeats the last sample


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", sweep(MODES, quick=["pack"]))
def test_compressed_examples_beyond_the_memory_limit_are_decoded_about_once(tmp_path, mode, monkeypatch):
    monkeypatch.setattr(frozen, "pool_tokens", lambda capacity: 2**15)
    tokens = np.random.default_rng(0).integers(2, 1000, 2**22, "u2")
    tokens[np.random.default_rng(1).random(len(tokens)) < 0.01] = EOS
    tokens[1:][(tokens[1:] == EOS) & (tokens[:-1] == EOS)] = 2  # an example of one token would be left out
    path = write_h5(tmp_path / "a.h5", {"compression": "lzf", "chunks": (2**11,)}, train=tokens)
    dataset = LanguageModelDataset(path, 1999, eos_token_id=EOS, examples=mode, batch_format="hf")
    loader = Loader(dataset, batch_size=16, memory_limit="6MiB")
    assert sum(int(batch["input_ids"].sum()) for batch in loader) == tokens.sum()
    assert loader.stats()["bytes_decoded"] < 1.6 * tokens.nbytes


@pytest.mark.parametrize("mode", MODES)
def test_a_file_listed_twice_keeps_its_held_out_examples_out_of_training(tmp_path, mode):
    arguments = stream(tmp_path)
    data = module_of(arguments | {"source": [arguments["source"]] * 2}, mode, val=0.1)
    assert sorted(examples_in(data.val_dataloader())) == EXAMPLES[96:]
    assert sorted(examples_in(data.train_dataloader())) == sorted(EXAMPLES[:96] * 2)


@pytest.mark.parametrize("mode", [None, *MODES])
def test_shares_count_samples(tmp_path, mode):
    arguments = two_files(tmp_path)
    arguments["source"] = [
        {"path": path, "share": share} for path, share in zip(arguments["source"], (3, 1), strict=True)
    ]
    loader = module_of(arguments, mode, val=0.1, epoch_samples=200, batch_size=200).train_dataloader()
    (batch,) = loader
    firsts = batch["input_ids"].max(1).values
    assert ((firsts < 150).sum(), (firsts >= 150).sum()) == (150, 50)


def test_buckets_spare_padding(tmp_path):
    batches = list(module_of(stream(tmp_path), "pad", val=0.2, batch_size=4, bucket=24).train_dataloader())
    assert sorted(examples_in(batches)) == EXAMPLES[:96]
    assert torch.cat([batch["attention_mask"].flatten() for batch in batches]).float().mean() > 0.95


def test_lightnings_command_line_takes_the_options(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    source = [{"path": stream(tmp_path)["source"], "share": 1}]
    options = {"train": json.dumps(source), "examples": "pad", "eos_token_id": EOS, "overlong": "drop", "seq_len": 40}
    options |= {"bucket": 2, "epoch_samples": 64, "cu_seqlens": "true"}
    arguments = [f"--data.{name}={value}" for name, value in options.items()]
    cli = LightningCLI(LightningModule, LanguageModelDataModule, args=arguments, run=False)
    batches = list(cli.datamodule.train_dataloader())
    assert [len(batch["inputs"]) for batch in batches] == [32, 32]
    assert batches[0]["cu_seq_lens_q"][-1] == batches[0]["inputs"].numel()


@pytest.mark.slow
def test_two_ranks_stop_and_resume_in_a_trainer(tmp_path):
    script = ROOT / "tests" / "support" / "examples_run.py"
    run_python(script, stream(tmp_path)["source"])
    for mode in MODES:
        reports = [json.loads(path.read_text()) for path in tmp_path.glob(f"{mode}.*.json")]
        assert len(reports) == 4  # two ranks, before and after
        for epoch in "01":
            assert sorted(first for report in reports for first in report.get(epoch, [])) == list(range(100, 220))


def test_what_tokenize_marks(tmp_path, capsys):
    records = [{"p": "ab", "r": "c"}, {"p": "", "r": "de"}]
    flags = ["--prompt-key", "p", "--response-key", "r", "--tokenizer", "bytes"]
    assert main(["tokenize", write_jsonl(tmp_path / "a.jsonl", records), *flags]) == 0
    (batch,) = Loader(dataset_of({"source": tmp_path / "a.h5"}, "pad", mask=True), shuffle=False)
    assert batch["labels"].tolist() == [[-100, -100, 99, 256], [100, 101, 256, -100]]
    windows = LanguageModelDataset(tmp_path / "a.h5", 6, eos_token_id="auto")
    assert windows[0]["position_ids"].tolist() == [0, 1, 2, 3, 0, 1]
    assert main(["check", str(tmp_path / "a.h5")]) == 0
    assert main(["inspect", str(tmp_path / "a.h5")]) == 0
    assert 'examples: "pack"\nseq_len: 511' in capsys.readouterr().out


def test_empty_rows_and_lone_tokens(tmp_path):
    arguments = variable(tmp_path, [(), (5,), (), (6, 7)])
    assert examples_in(Loader(dataset_of(arguments, "pack"))) == [(6, 7)]
    batches = Loader(dataset_of(arguments, "pad", batch_format="shifted"), batch_size=1, shuffle=False)
    assert [batch["mask"].tolist() for batch in batches] == [[[False]], [[True]]]


def test_mistakes_name_their_remedy(tmp_path):
    arguments = stream(tmp_path)
    with pytest.raises(DataError, match=r"a\.h5.*Set `eos_token_id`"):
        dataset_of(arguments, "pad", eos_token_id=None)
    with pytest.raises(DataError, match=r"a\.h5: eos_token_id='auto' needs"):
        dataset_of(arguments, "pad", eos_token_id="auto")
    with pytest.raises(ValueError, match="`offset` is for windows"):
        dataset_of(arguments, "pack", offset="random")
    with pytest.raises(ValueError, match="Set `examples`"):
        dataset_of(arguments, None, overlong="drop")
    with pytest.raises(DataError, match="token 0 of example 119 has the id 219, outside vocab_size=219"):
        list(Loader(dataset_of(arguments, "pack", vocab_size=219)))
    with pytest.raises(DataError, match=r"rows differ in length\. Set `examples`"):
        dataset_of(variable(tmp_path), None)


@pytest.mark.parametrize(("batch_format", "key"), [("hf", "input_ids"), ("shifted", "inputs")])
@pytest.mark.parametrize("mode", MODES)
def test_padding_has_its_id_even_beyond_the_stored_type(tmp_path, mode, batch_format, key):
    options = stream(tmp_path) | {"examples": mode, "batch_format": batch_format, "pad_token_id": 70_000}
    (batch,) = Loader(LanguageModelDataset(**options), batch_size=200)
    is_padding = batch["attention_mask"] == 0 if mode == "pad" else batch["document_ids"] == -1
    assert is_padding.any()
    assert torch.equal(batch[key] == 70_000, is_padding)
    with pytest.raises(ValueError, match="pad_token_id=70000 is outside vocab_size=300"):
        LanguageModelDataset(**options, vocab_size=300)


@pytest.mark.parametrize("batch_format", ["hf", "shifted"])
@pytest.mark.parametrize("mode", MODES)
def test_a_sample_as_text_marks_what_is_learnt(tmp_path, mode, batch_format):
    source = write_jsonl(tmp_path / "a.jsonl", [{"q": "Où? ", "a": "Là."}, {"q": "2? ", "a": "2"}])
    assert main(["tokenize", source, "--prompt-key", "q", "--response-key", "a", "--tokenizer", "bytes"]) == 0
    data = LanguageModelDataModule(tmp_path / "a.h5", examples=mode, batch_format=batch_format, batch_size=2)
    (batch,) = data.train_dataloader()
    rows = [
        {key: values[row] for key, values in batch.items() if np.ndim(values) == 2}
        for row in range(2 if mode == "pad" else 1)
    ]
    texts = sorted(map(data.as_text, rows), reverse=True)
    assert "".join(texts) == "Où? «Là.<|endoftext|>»2? «2<|endoftext|>»"
