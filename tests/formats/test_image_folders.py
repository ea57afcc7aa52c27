"""Folders of images, against the files themselves and the order of torchvision's `ImageFolder`."""

import os

import numpy as np
import pytest
import torch
from support import joined
from support.commands import last_checkpoint, last_metrics, train
from support.images import assert_once_on_ranks_and_resumes, photo, pixels_of, write_folder
from support.storage import assert_same_batches

from batchloom import ArrayDataModule, ArrayDataset, DataError, Loader
from batchloom.formats import saved_scans
from batchloom.models.classifier import Classifier
from batchloom.testing import check_format
from batchloom.transforms import DecodeImage, PerSample

NAMES = ["Zebra/0.jpg", "a 10/10.JPEG", "a 10/2.png", "a 10/deep/1.jpg", "a 9/é#?.webp", "a 9/ü.v2.BMP"]
KINDS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "bmp": "BMP"}
FILES = {name: photo(seed, kind=KINDS[name.rpartition(".")[2].lower()]) for seed, name in enumerate(NAMES)}
CLUTTER = ["a 9/._0.jpg", "a 9/Thumbs.db", ".ipynb_checkpoints/0.jpg", "__MACOSX/a 9/0.jpg", ".DS_Store", "notes.txt"]


@pytest.fixture
def folder(served):
    return write_folder(served / "photos", FILES | dict.fromkeys(CLUTTER, b"\0\5\26\7"))


def classes(folder, *names, count=2):
    return write_folder(folder, {f"{name}/{at}.jpg": photo(at) for name in names for at in range(count)})


def test_a_folder_gives_its_files_with_their_classes(folder):
    dataset = ArrayDataset(folder)
    assert dataset.categories == {"label": ["Zebra", "a 10", "a 9"]}
    assert [dataset[at]["image"].tobytes() for at in range(len(dataset))] == list(FILES.values())
    (batch,) = Loader(dataset, transform=DecodeImage("image"), shuffle=False)
    assert batch["name"] == NAMES
    assert batch["label"].tolist() == [0, 1, 1, 1, 2, 2]
    np.testing.assert_array_equal(batch["image"], list(map(pixels_of, FILES.values())))


def test_a_folder_conforms(tmp_path):
    names = [f"{name}/{at}.jpg" for name in "abc" for at in range(4)]
    files = [np.frombuffer(photo(at), np.uint8) for at in range(12)]
    write_folder(tmp_path, dict(zip(names, files, strict=True)))
    check_format(tmp_path, {"image": files, "label": np.arange(12) // 4, "name": names})


def test_a_flat_folder_has_no_labels_and_its_numbers_are_in_order(tmp_path):
    write_folder(tmp_path, {f"{at}.jpg": photo(at) for at in (10, 2, 1)} | {"boxes/1.xml": b"<a/>"})
    (batch,) = Loader(ArrayDataset(tmp_path), shuffle=False, transform=DecodeImage("image"))
    assert list(batch) == ["image", "name"]
    assert batch["name"] == ["1.jpg", "2.jpg", "10.jpg"]
    with pytest.raises(DataError, match="no subfolders with images"):
        ArrayDataset(tmp_path, ["label"])


def test_ranks_share_a_folder_and_resume(tmp_path):
    assert_once_on_ranks_and_resumes(ArrayDataset(classes(tmp_path, "a", "b", "c", count=8)), "name")


@pytest.mark.slow
def test_a_bucket_gives_the_same_batches(folder, bucket):
    remote = ArrayDataset(bucket.upload(folder, "photos"), storage_options=bucket.options)
    assert_same_batches(Loader(remote, batch_size=4, seed=0), Loader(ArrayDataset(folder), batch_size=4, seed=0))


def test_a_saved_listing_follows_the_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_scans, "_LONG_SECONDS", 0)
    options = {"cache_dir": tmp_path / "cache"}
    ArrayDataset(folder, **options)
    with monkeypatch.context() as patch:
        patch.setattr("batchloom.formats.images.list_files", None)
        (folder / NAMES[0]).write_bytes(larger := photo(0, (90, 90)))
        assert ArrayDataset(folder, **options)[0]["image"].tobytes() == larger
    (folder / "a 10/deep/2.jpg").write_bytes(photo(0))
    assert ArrayDataset(folder, **options)[4]["name"] == "a 10/deep/2.jpg"


def test_classes_have_the_codes_of_training_in_every_split(tmp_path):
    data = ArrayDataModule(classes(tmp_path / "train", "b", "c", "d"), classes(tmp_path / "val", "a", "d"))
    assert joined(list(data.val_dataloader()), "label").tolist() == [3, 3, 2, 2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.jpg", "b/1.jpg", "plot.png"], "'plot.png' lies beside the folders of the classes"),
        (["train/a/1.jpg", "Val/a/1.jpg"], "are splits, not classes"),
        (["seg_test/a/1.jpg", "seg_train/a/1.jpg", "pred/1.jpg"], "'seg_train', 'seg_test' are splits"),
        (["train2017/1.jpg", "val2017/1.jpg"], "are splits"),
        (["train/a/1.jpg"], "are splits"),
    ],
)
def test_labels_that_would_be_wrong_are_refused(tmp_path, names, message):
    write_folder(tmp_path, dict.fromkeys(names, photo(0)))
    with pytest.raises(DataError, match=message):
        ArrayDataset(tmp_path)
    assert len(ArrayDataset(tmp_path, ["image"])) == len(names)


def test_classes_may_be_named_like_splits_and_in_either_form_of_unicode(tmp_path):
    names = ["bullet_train", "caf\xe9", "test_tube", "train", "valley"]
    data = ArrayDataModule(classes(tmp_path / "a", *names), classes(tmp_path / "b", "cafe\u0301"))
    assert joined(list(data.val_dataloader()), "label").tolist() == [1, 1]
    assert data.categories == {"label": names}


def test_a_split_inside_another_is_refused(tmp_path):
    data = ArrayDataModule(classes(tmp_path, "a", "b"), classes(tmp_path / "held", "a", "b"))
    with pytest.raises(DataError, match=r"held.*in both"):
        data.setup("fit")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_splits_may_be_links_but_not_to_the_same_image(tmp_path, link):
    pool = classes(tmp_path, "pool", count=3) / "pool"
    for at, split in enumerate(["train", "train", "val"]):
        (tmp_path / split / "a").mkdir(parents=True, exist_ok=True)
        link(pool / f"{at}.jpg", tmp_path / split / f"a/{at}.jpg")
    ArrayDataModule(tmp_path / "train", tmp_path / "val").setup("fit")
    link(pool / "1.jpg", tmp_path / "val/a/other.jpg")
    with pytest.raises(DataError, match=r"val/a/other\.jpg.*in both.*train/a/1\.jpg"):
        ArrayDataModule(tmp_path / "train", tmp_path / "val").setup("fit")


def test_a_resume_follows_a_moved_folder_but_not_a_moved_image(tmp_path):
    def loader(name):
        return Loader(ArrayDataset(tmp_path / name), batch_size=2, training=True, seed=0)

    classes(tmp_path / "old", "a", "b")
    state = loader("old").state_dict()
    (tmp_path / "old").rename(tmp_path / "new")
    loader("new").load_state_dict(state)
    (tmp_path / "new/a/0.jpg").rename(tmp_path / "new/b/2.jpg")
    with pytest.raises(ValueError, match="the data has changed"):
        loader("new").load_state_dict(state)


def test_links_are_followed_but_not_to_nowhere_or_in_circles(tmp_path):
    classes(tmp_path / "photos", "a")
    os.symlink(classes(tmp_path / "others", "b") / "b", tmp_path / "photos/b")
    assert len(ArrayDataset(tmp_path / "photos")) == 4
    os.symlink(tmp_path / "mount", tmp_path / "photos/a/up")
    with pytest.raises(DataError, match="a/up is a link to a folder that is not there"):
        ArrayDataset(tmp_path / "photos")
    os.symlink(tmp_path / "photos", tmp_path / "mount")
    with pytest.raises(DataError, match="'a/up' is a link"):
        ArrayDataset(tmp_path / "photos")


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", photo(0)[:-40], None, "broken link"])
def test_a_bad_file_is_named_or_replaced(tmp_path, content):
    dataset = ArrayDataset(classes(tmp_path, "a", "b", count=4))
    (tmp_path / "b/1.jpg").unlink()
    if isinstance(content, str):
        (tmp_path / "b/1.jpg").symlink_to(content)
    elif content is not None:
        (tmp_path / "b/1.jpg").write_bytes(content)
    with pytest.raises(DataError, match=rf"{tmp_path.name}.*sample 'b/1\.jpg'"):
        list(Loader(dataset, transform=DecodeImage("image")))
    (batch,) = Loader(dataset, transform=DecodeImage("image"), training=True, max_damaged=1)
    assert batch["replaced"].sum() == 1
    assert "b/1.jpg" not in batch["name"]


def test_the_classifier_takes_no_names_for_labels(in_tmp_path, tmp_path, capsys):
    assert train("datamodule=image_folder", f"datamodule.train={classes(tmp_path, 'a') / 'a'}") != 0
    assert "a subfolder for each class" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [(["images"], "classes 'images' in `val`"), (["Cat", "dog"], "classes 'Cat' in `val`"), (["."], "as `predict`")],
)
def test_the_classifier_refuses_a_split_whose_score_would_mislead(tmp_path, names, message):
    folders = classes(tmp_path / "a", "cat", "dog"), classes(tmp_path / "b", *names)
    with pytest.raises(DataError, match=message):
        Classifier.for_data(ArrayDataModule(*folders, transform=DecodeImage("image")))


def test_the_classifier_finds_further_classes_and_those_that_a_function_makes(tmp_path):
    folders = classes(tmp_path / "a", "cat", "dog"), classes(tmp_path / "b", "cat", "ant")
    data = ArrayDataModule(*folders, transform=[DecodeImage("image"), PerSample(torch.clone, "image")])
    assert Classifier.for_data(data).hparams.class_names == ["cat", "dog", "ant"]
    shift = PerSample(lambda sample: {**sample, "label": sample["label"] + 5}, evaluate=True)
    data = ArrayDataModule(*folders, transform=[DecodeImage("image"), shift])
    assert Classifier.for_data(data).hparams.classes == [5, 6, 7]


def test_a_classifier_trains_with_one_command(in_tmp_path, tmp_path):
    classes(tmp_path / "photos", "cat", "dog")
    assert (
        train("datamodule=image_folder", "datamodule.train=photos", "datamodule.val=0.25", "trainer.max_epochs=1") == 0
    )
    assert "val/accuracy" in last_metrics()
    assert last_checkpoint()["hyper_parameters"]["class_names"] == ["cat", "dog"]
