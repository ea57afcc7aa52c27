"""Tar shards, against what was written and what the webdataset package reads."""

import gzip
import pickle
import tarfile

import numpy as np
import pytest
from support.commands import last_checkpoint, train
from support.images import assert_once_on_ranks_and_resumes, npy, photo, pixels_of, write_tar
from support.storage import assert_same_batches

from batchloom import ArrayDataset, DataError, Loader
from batchloom.formats.tar import index
from batchloom.storage.braces import expand_braces
from batchloom.testing import check_format
from batchloom.transforms import DecodeImage


def members(numbers):
    return {f"{at:03}.{kind}": data for at in numbers for kind, data in (("cls", b"%d" % at), ("jpg", photo(at)))}


def shards(folder, count=3, length=8):
    for shard in range(count):
        write_tar(folder / f"shard-{shard:03}.tar", members(range(shard * length, (shard + 1) * length)))
    return f"shard-{{000..{count - 1:03}}}.tar"


def samples_of(*arguments, **options):
    dataset = ArrayDataset(*arguments, **options)
    return [dataset[at] for at in range(len(dataset))]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # webdataset leaves files open
@pytest.mark.parametrize("layout", ["USTAR_FORMAT", "GNU_FORMAT", "PAX_FORMAT"])
def test_samples_are_those_that_webdataset_reads(tmp_path, layout):
    webdataset = pytest.importorskip("webdataset")
    path = str(tmp_path / "a.tar")
    with webdataset.TarWriter(path, format=layout) as writer:
        for at in range(5):
            sample = {"jpg": photo(at), "cls": at - 1, "txt": "é\0" * at, "meta.json": {"a": at}, "pyd": [at]}
            arrays = {"npy": np.full((2, 3), at, "f2"), "ids.npy": np.arange(at)}
            writer.write({"__key__": f"v1.0/{'long' * 20}/{'ü' * 20}{at}", **sample, **arrays})
    expected = list(webdataset.WebDataset(path, shardshuffle=False))
    for got, raw in zip(samples_of(path), expected, strict=True):
        assert set(got) == {key for key in raw if key not in ("__url__", "__local_path__")}
        assert (got["__key__"], got["cls"]) == (raw["__key__"], int(raw["cls"]))
        assert (got["txt"], got["meta.json"]) == (raw["txt"].decode(), raw["meta.json"].decode())
        assert (got["jpg"].tobytes(), got["pyd"].tobytes()) == (raw["jpg"], raw["pyd"])
        assert (npy(got["npy"]), npy(got["ids.npy"])) == (raw["npy"], raw["ids.npy"])


@pytest.mark.slow
def test_a_shard_conforms(tmp_path):
    arrays = np.arange(12 * 24, dtype="f4").reshape(12, 4, 6)
    ids = [np.arange(at + 1) for at in range(12)]
    content = members(range(12))
    for at in range(12):
        content |= {f"{at:03}.npy": npy(arrays[at]), f"{at:03}.ids.npy": npy(ids[at]), f"{at:03}.txt": b"a" * at}
    expected = {"cls": np.arange(12), "npy": arrays, "ids.npy": ids, "txt": ["a" * at for at in range(12)]}
    files = [np.frombuffer(photo(at), np.uint8) for at in range(12)]
    check_format(write_tar(tmp_path / "a.tar", content), expected | {"jpg": files})


def test_ranks_share_shards_and_resume(tmp_path):
    assert_once_on_ranks_and_resumes(ArrayDataset(tmp_path / shards(tmp_path)), "__key__")


def test_shards_behind_a_url_give_the_same_batches(served, server):
    pattern = shards(served)
    loaders = [
        Loader(ArrayDataset(source), batch_size=5, seed=0, transform=DecodeImage("jpg"))
        for source in (f"{server.url}/{pattern}", served)
    ]
    assert_same_batches(*loaders)
    for batch in loaders[0]:
        np.testing.assert_array_equal(batch["jpg"], [pixels_of(photo(at)) for at in batch["cls"].tolist()])


def test_a_shard_is_indexed_once_until_it_changes(tmp_path, monkeypatch):
    path = write_tar(tmp_path / "a.tar", members(range(3)) | {"002.bin": bytes(2**20)})
    options = {"cache_dir": tmp_path / "cache"}
    ArrayDataset(path, ["jpg"], **options)
    index._recent.pop_all()
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "TarFile", None)
        assert samples_of(path, ["cls"], **options)[2] == {"cls": 2}
    write_tar(path, members(range(3, 6)) | {"005.bin": bytes(2**20)})
    assert samples_of(path, ["cls"], **options)[2] == {"cls": 5}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [("{8..10}", "8 9 10"), ("{08..10}", "08 09 10"), ("{2..1}{a,}", "2a 2 1a 1"), ("{split}", "{split}")],
)
def test_braces_expand_as_in_a_shell(pattern, names):
    assert expand_braces(pattern) == names.split()


def test_a_missing_shard_and_a_vast_pattern_are_errors(tmp_path):
    shards(tmp_path, count=2, length=1)
    with pytest.raises(DataError, match=r"shard-002\.tar: there is no such file"):
        ArrayDataset(tmp_path / "shard-{000..002}.tar")
    with pytest.raises(DataError, match="at most"):
        ArrayDataset(tmp_path / "shard-{0..99999999999}.tar")


def test_shards_as_tar_and_cat_make_them(tmp_path):
    clutter = dict.fromkeys(["._a.JPG", "./._a.cls", "__MACOSX/a.jpg", "__meta__/a.json", "LICENSE"], b"\0")
    clutter |= dict.fromkeys(["./README.md", "v1.0/Thumbs.db", ".ipynb_checkpoints/a-checkpoint.jpg"], b"\0")
    first = write_tar(
        tmp_path / "1", {"a.JPG": b"A", "b.png": b"B", **clutter, "b.CLS": b" 1\r\n", "./a.cls": "\ufeff0".encode()}
    )
    with tarfile.open(first, "a") as archive:
        for name, target in (("c.jpg", "a.JPG"), ("c.cls", "b.CLS")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.LNKTYPE, target
            archive.addfile(link)
    second = write_tar(tmp_path / "2", [("../d.jpg", b"D"), ("../d.cls", b"3"), ("../d.jpg", b"E"), ("../d.cls", b"4")])
    (tmp_path / "both").write_bytes(first.read_bytes() + second.read_bytes())
    got = samples_of(tmp_path / "both", {"x": "jpg;png", "y": "cls"})
    assert [(one["x"].tobytes(), one["y"]) for one in got] == [(b"A", 0), (b"B", 1), (b"A", 1), (b"D", 3), (b"E", 4)]


def test_a_sample_takes_no_member_from_a_later_one_of_its_name(tmp_path):
    content = [("a.jpg", b"A"), ("b.cls", b"1"), ("b.jpg", b"B"), ("a.cls", b"2"), ("a.jpg", b"C")]
    dataset = ArrayDataset(write_tar(tmp_path / "a.tar", content))
    assert (dataset[2]["jpg"].tobytes(), dataset[2]["cls"]) == (b"C", 2)
    with pytest.raises(DataError, match="has no member 'cls'"):
        dataset[0]


def test_no_shard_of_a_folder_is_passed_over(tmp_path):
    shards(tmp_path, count=2, length=1)
    write_tar(tmp_path / "shard-001.tar.gz", members([1]), "w:gz")
    assert len(ArrayDataset(tmp_path)) == 2
    (tmp_path / "shard-001.tar").unlink()
    with pytest.raises(DataError, match=r"shard-001\.tar\.gz.*gunzip"):
        ArrayDataset(tmp_path)
    write_tar(tmp_path / "shard-001.tar", {})
    with pytest.raises(DataError, match=r"shard-001\.tar: it holds no samples"):
        ArrayDataset(tmp_path)


def test_a_pipe_is_not_run():
    with pytest.raises(DataError, match="Give the URL"):
        ArrayDataset("pipe:cat shard-{0..1}.tar")


@pytest.mark.parametrize("shapes", [[(2, 3)] * 5, [(2, 3), (1, 4), (0, 2), (5, 1), (2, 3)]], ids=["alike", "ragged"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_members_keep_their_shapes(tmp_path, shapes, order):
    arrays = [np.asarray(np.random.default_rng(0).random(shape), ">f4", order=order) for shape in shapes]
    write_tar(tmp_path / "0.tar", {f"{at}.npy": npy(values) for at, values in enumerate(arrays[:4])})
    write_tar(tmp_path / "1.tar", {"4.npy": npy(arrays[4])})
    (batch,) = Loader(ArrayDataset(tmp_path, ragged="list"), shuffle=False)
    for got, values in zip(batch["npy"], arrays, strict=True):
        np.testing.assert_array_equal(got, values)


DAMAGE = {
    "has no member 'jpg'": {"000.jpg": None},
    "has no member 'cls'": {"000.cls": None},
    "has no member 'npy'": {"000.npy": None},
    "is no whole number": {"000.cls": b"cat"},
    "does not decode": {"000.jpg": pickle.dumps(print)},
    "pickle, which is never loaded": {"000.npy": npy(np.array([print]))},
    "does not fit the shape": {"000.npy": npy(np.zeros(2))[:-1]},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_sample_is_named_or_replaced(tmp_path, message):
    content = members(range(6)) | {f"{at:03}.npy": npy(np.full(2, at, float)) for at in range(6)} | DAMAGE[message]
    dataset = ArrayDataset(write_tar(tmp_path / "a.tar", {name: data for name, data in content.items() if data}))
    with pytest.raises(DataError, match=rf"a\.tar.*sample '000'.*{message}"):
        list(Loader(dataset, transform=DecodeImage("jpg")))
    (batch,) = Loader(dataset, transform=DecodeImage("jpg"), training=True, max_damaged=1)
    assert sorted(batch["cls"][~batch["replaced"]].tolist()) == [1, 2, 3, 4, 5]
    assert batch["npy"][:, 0].tolist() == batch["cls"].tolist()


def test_no_cut_or_spoilt_header_goes_unseen(tmp_path):
    whole = write_tar(tmp_path / "a.tar", members(range(3))).read_bytes()
    with tarfile.open(tmp_path / "a.tar") as archive:
        headers = [member.offset for member in archive]
        end = archive.offset
    cuts = [whole[:size] for size in (*range(300, end, 700), *headers[1:], end, end + 100)]
    spoilt = [whole[:at] + fill + whole[at + len(fill) :] for at in headers[1:] for fill in (b"?", bytes(512))]
    for data in cuts + spoilt:
        (tmp_path / "a.tar").write_bytes(data)
        with pytest.raises(DataError, match=r"a\.tar.*(truncated|damaged)"):
            next(iter(Loader(ArrayDataset(tmp_path / "a.tar"), batch_size=1, shuffle=False)))


@pytest.mark.slow
def test_max_damaged_trains_on_what_a_truncated_shard_has(in_tmp_path, tmp_path):
    path = write_tar(tmp_path / "a.tar", members(range(8)) | {"007.json": b"{}"})
    with tarfile.open(path) as archive:
        path.write_bytes(path.read_bytes()[: archive.getmember("004.jpg").offset_data + 9])
    overrides = ["datamodule=webdataset", "datamodule.train=a.tar", "trainer.max_epochs=1"]
    assert train(*overrides, "datamodule.max_damaged=1") == 0
    assert last_checkpoint()["hyper_parameters"]["classes"] == [0, 1, 2, 3]


@pytest.mark.parametrize("source", ["a.tar.gz", "*.gz", "."])
def test_a_gzipped_shard_gets_the_remedy(tmp_path, source):
    plain = write_tar(tmp_path / ".plain", members(range(2)))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(plain.read_bytes()))
    with pytest.raises(DataError, match=r"a\.tar\.gz.*gunzip"):
        ArrayDataset(tmp_path / source)
