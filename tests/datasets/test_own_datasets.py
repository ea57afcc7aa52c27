"""Users' own samples: `Dataset`, `open_field` and `check_dataset`."""

import threading

import numpy as np
import pytest
from support import joined, numbered_h5, numbered_x, write_h5
from support.cases import slow
from torch.utils.data import DataLoader

from batchloom import DataError, DataModule, Dataset, Loader, open_field
from batchloom.testing import check_dataset
from batchloom.transforms import Scale

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:Each epoch decodes")

ROWS = 12_000
WIDTH = 64


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return [numbered_h5(folder / f"{n}.h5", ROWS // 2, n * ROWS // 2, WIDTH, chunk=25) for n in range(2)]


class Chosen(Dataset):
    """Sample i is the rows `table[i]`."""

    def __init__(self, source, table):
        self.x = open_field(source, "x")
        self.table = table

    def __len__(self):
        return len(self.table)

    def request(self, samples, rng):
        return {"x": self.x.rows(self.table[samples])}


class Jittered(Chosen):
    def request(self, samples, rng):
        return {"x": self.x.rows(samples + rng.child("shift").integers(5))}

    def assemble(self, values, samples, rng):
        return {"x": values["x"], "row": samples + rng.child("shift").integers(5), "noise": rng.uniform()}


TABLES = {
    "pairs": np.arange(ROWS - 1)[:, None] + [0, 1],
    "strided windows": np.arange(0, ROWS - 10, 7)[:, None] + np.arange(10),
    "uneven": np.flatnonzero(np.arange(ROWS) % 100 < 90),
    "scattered": np.random.default_rng(0).integers(ROWS, size=(900, 2, 3)),
    "backwards": np.arange(ROWS)[::-20],
    "with a far row": np.column_stack([np.arange(0, ROWS, 9), np.arange(0, ROWS, 9) * 5 % ROWS]),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("memory_limit", [slow("1GiB"), "1MiB"])
@pytest.mark.parametrize("shuffle", ["auto", "blocks", False])
def test_any_rows_have_the_right_values(files, engine, table, memory_limit, shuffle):
    rows = TABLES[table]
    options = {"batch_size": 300, "shuffle": shuffle, "memory_limit": memory_limit, "return_index": True}
    batches = list(Loader(Chosen(files, rows), **options))
    index = joined(batches, "index")
    assert sorted(index) == list(range(len(rows)))
    expected = numbered_x(rows[index].ravel(), WIDTH).reshape(*rows.shape, WIDTH)
    np.testing.assert_array_equal(joined(batches, "x"), expected, strict=True)


@pytest.mark.filterwarnings("error:Each epoch decodes")
@pytest.mark.parametrize("table", ["pairs", "strided windows", "uneven"])
def test_neighbouring_samples_share_their_decoding(files, table):
    loader = Loader(Chosen(files, TABLES[table]), memory_limit="1MiB")
    list(loader)
    assert loader.stats()["shuffle"] == "blocks"
    assert loader.stats()["bytes_decoded"] < 1.3 * ROWS * WIDTH * 4


def test_draws_in_requests_are_the_same_on_any_threads(files):
    dataset = Jittered(files, range(ROWS - 5))
    runs = [list(Loader(dataset, batch_size=200, memory_limit="1MiB", num_threads=threads)) for threads in (0, 3)]
    np.testing.assert_array_equal(joined(runs[0], "x"), numbered_x(joined(runs[0], "row"), WIDTH))
    for key in ("x", "noise"):
        np.testing.assert_array_equal(joined(runs[0], key), joined(runs[1], key))


def test_indexing_fractions_and_torchs_dataloader(files):
    dataset = Chosen(files, np.arange(100))
    np.testing.assert_array_equal(dataset[-1]["x"], numbered_x([99], WIDTH)[0])
    np.testing.assert_array_equal(joined(DataLoader(dataset, 30), "x"), numbered_x(range(100), WIDTH))
    data = DataModule(dataset, val=0.2, return_index=True)
    batches = [*data.train_dataloader(), *data.val_dataloader()]
    assert sorted(joined(batches, "index")) == list(range(100))
    np.testing.assert_array_equal(joined(batches, "x"), numbered_x(joined(batches, "index"), WIDTH))


def test_a_field_says_what_it_is(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=np.zeros((3, 5), ">i2"))
    field = open_field([path, write_h5(tmp_path / "b.h5", x=np.zeros((3, 2), "f4"))], "x", row_axis=1)
    assert (len(field), field.shape, field.dtype) == (7, (7, 3), np.float32)
    with pytest.raises(DataError, match=r"a\.h5: field 'z'.*'x'"):
        open_field(path, "z")


@pytest.mark.parametrize("row", [-1, ROWS])
def test_a_row_out_of_range_is_raised_at_its_batch(files, row):
    table = np.arange(ROWS)
    table[501] = row
    seen = []
    with pytest.raises(IndexError, match=rf"0\.h5: field 'x': row {row} is out of range"):
        seen.extend(Loader(Chosen(files, table), batch_size=10, shuffle=False))
    assert len(seen) == 50


def assembling(function):
    return type("Mine", (Chosen,), {"assemble": function})


def test_what_assemble_gives_becomes_tensors(files):
    def assemble(self, values, samples, rng):
        return {
            "flipped": values["x"][:, ::-1],
            "one": np.broadcast_to(1, len(samples)),
            "name": list(map(str, samples)),
        }

    [batch] = Loader(assembling(assemble)(files, np.arange(3)), shuffle=False)
    np.testing.assert_array_equal(batch["flipped"], numbered_x(range(3), WIDTH)[:, ::-1])
    assert (batch["one"].tolist(), batch["name"]) == ([1, 1, 1], ["0", "1", "2"])


def test_a_wrong_result_of_assemble_is_named(files):
    dataset = assembling(lambda self, values, samples, rng: {"mean": values["x"].mean(0)})(files, np.arange(9))
    with pytest.raises(ValueError, match=r"Mine.assemble gave 'mean' the shape \(64,\) for 9 samples"):
        list(Loader(dataset))


@pytest.mark.parametrize("length", [1, 7, ROWS - 5])
def test_a_sound_dataset_passes_the_check(files, length):
    assert check_dataset(Jittered(files, range(length))) is None


def counting(self, values, samples, rng):
    self.calls = getattr(self, "calls", 0) + 1
    return {"x": values["x"] + self.calls}


FAULTS = {
    "random numbers from `rng` only": lambda self, values, samples, rng: {"x": np.random.random(len(samples))},
    "keep no state": counting,
    "depends on the others": lambda self, values, samples, rng: {"x": values["x"] - values["x"].mean(0)},
    "Threads gave other": lambda self, values, samples, rng: {
        "x": np.full(len(samples), threading.current_thread() is threading.main_thread())
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_names_a_broken_promise(files, fault):
    with pytest.raises(AssertionError, match=fault):
        check_dataset(assembling(FAULTS[fault])(files, np.arange(50)))


def test_the_check_finds_what_cannot_be_pickled(files):
    dataset = Chosen(files, np.arange(50))
    dataset.lock = threading.Lock()
    with pytest.raises(AssertionError, match="does not pickle"):
        check_dataset(dataset)


class Linked(Chosen):
    """A row's first value names another row."""

    def assemble(self, values, samples, rng):
        return {"linked": values.read(self.x.rows(values["x"][:, 0].astype(int)))}


def test_assemble_reads_rows_that_follow_from_other_rows(files):
    dataset = Linked(files, np.arange(200))
    expected = numbered_x(numbered_x(np.arange(200))[:, 0].astype(int), WIDTH)
    np.testing.assert_array_equal(joined(Loader(dataset, shuffle=False), "linked"), expected)
    np.testing.assert_array_equal(dataset[150]["linked"], expected[150])
    check_dataset(dataset)


class Summed(Chosen):
    def finish_batch(self, batch):
        return batch | {"sum": batch["x"].astype("f8").sum(keepdims=True)}


@pytest.mark.parametrize("options", [{}, {"sample_transform": dict}], ids=["plain", "after_sample_transform"])
def test_finish_batch_gets_each_batch_as_arrays(files, options):
    dataset = Summed(files, np.arange(100))
    dataset.finishes_batches = True
    data = DataModule(dataset, val=0.2, batch_size=7, **options)
    for batch in [*data.train_dataloader(), *data.val_dataloader()]:
        assert batch["sum"].item() == batch["x"].double().sum().item()


def test_a_method_that_is_only_named_finish_batch_is_left_alone(files):
    dataset = Summed(files, np.arange(10))
    assert list(next(iter(Loader(dataset)))) == ["x"]
    with pytest.warns(UserWarning, match="never called.*finishes_batches"):
        check_dataset(dataset)


class Doubled(Chosen):
    def assemble(self, values, samples, rng):
        return {"x": values["x"] * 2}


class Labelled(Chosen):
    def assemble(self, values, samples, rng):
        return {"x": values["x"], "odd": samples % 2}

    def passes_through(self, name):
        return name == "x"


class DoubledAgain(Labelled):
    """Its parent's promise is not about this `assemble`."""

    def assemble(self, values, samples, rng):
        return {"x": values["x"] * 2}


@pytest.mark.parametrize(("kind", "factor"), [(Chosen, 1), (Doubled, 2), (Labelled, 1), (DoubledAgain, 2)])
def test_transforms_see_what_assemble_made(files, kind, factor):
    rows = np.arange(ROWS)[::-7]
    loader = Loader(kind(files, rows), transform=Scale("x", 0.5), shuffle=False)
    np.testing.assert_array_equal(joined(loader, "x"), numbered_x(rows, WIDTH) * factor / 2)
