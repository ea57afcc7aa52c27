"""URLs that fail, change or refuse: retries, and clear errors that show no secret."""

import socket
import sys
import traceback

import h5py
import numpy as np
import pytest
from support import write_h5
from support.cases import slow
from support.range_server import RangeServer
from support.storage import SECRET, assert_every_row_once, noisy_h5

from batchloom import DataError, HDF5Dataset, Loader
from batchloom.cli.main import main


def fail_one_in_seven(server, fault):
    """Gives the numbers of the requests that were failed, as they come."""
    failed = []

    def fault_of(number):
        if number % 7 != 1:
            return None
        failed.append(number)
        return fault

    server.fault = fault_of
    return failed


def assert_retried(loader, failed, fault):
    assert len(failed) > 1
    # After a reset aiohttp may itself try once more, unseen. After "less", the rest is asked for.
    if fault not in ("reset", "less"):
        assert loader.stats()["retries"] > 0


@pytest.mark.parametrize("fault", [503, 429, "short", "less", "reset"])
def test_one_request_in_seven_fails_and_every_row_comes_once(server, served, fault):
    x = noisy_h5(served / "a.h5", rows=4000)
    failed = fail_one_in_seven(server, fault)
    loader = Loader(HDF5Dataset(f"{server.url}/*.h5"), memory_limit="512KiB")
    assert_every_row_once(loader, x)
    assert_retried(loader, failed, fault)


@pytest.mark.parametrize("fault", [503, slow("short"), slow("reset")])
def test_s3_requests_are_retried_too(bucket, server, served, fault):
    (served / "bucket").mkdir()
    x = noisy_h5(served / "bucket/a.h5", rows=600)
    failed = fail_one_in_seven(server, fault)
    dataset = HDF5Dataset("s3://bucket/a.h5", storage_options=bucket.options | {"endpoint_url": server.url})
    loader = Loader(dataset, memory_limit="128KiB", block_size=20, shuffle="blocks")
    assert_every_row_once(loader, x)
    assert_retried(loader, failed, fault)


def test_resets_that_outlast_the_clients_own_retry_are_retried(bucket, server, served):
    (served / "bucket").mkdir()
    x = noisy_h5(served / "bucket/a.h5", rows=600)
    server.fault = lambda number: "reset" if number <= 5 else None  # the opening's first request, again and again
    dataset = HDF5Dataset("s3://bucket/a.h5", storage_options=bucket.options | {"endpoint_url": server.url})
    assert server.requests > 5
    assert_every_row_once(Loader(dataset), x)


def test_a_store_that_stays_down_ends_the_epoch_and_is_no_damage(server, served):
    noisy_h5(served / "a.h5")
    loader = Loader(HDF5Dataset(f"{server.url}/a.h5", ["x"]), max_damaged=10**6)
    server.reset_counts()
    server.fault = lambda number: 503
    with pytest.raises(DataError, match=r"a\.h5: it cannot be read, after 10 attempts \(HTTP status 503\)"):
        list(loader)
    assert server.requests <= 30


def refusal(source, match, **options):
    with pytest.raises(DataError, match=match) as caught:
        list(Loader(HDF5Dataset(source, **options)))
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + str(caught.value.file)
    return caught.value


def test_bad_input_is_refused_at_once_with_the_remedy(server, served):
    noisy_h5(served / "a.h5")
    url = f"{server.url}/a.h5"
    asked = []
    server.before_reply = asked.append
    assert refusal(f"{url}x?sig={SECRET}", "a.h5x: there is no such object. Check the URL").file == f"{url}x"
    server.password = "other"
    refusal(f"{url}?sig={SECRET}", r"access is refused \(HTTP status 403\). Check the credentials")
    refusal(url.replace("//", f"//me:{SECRET}@"), "access is refused")
    server.password = None
    server.lists = False
    refusal(f"{server.url}/*.h5", "does not list it. Name the files")
    server.serves_ranges = False
    refusal(url, "does not serve byte ranges")
    assert sum("/a.h5" in path and path.count("/") == 1 for path in asked) == 6  # the others look for a Zarr store


def test_bad_input_on_s3(bucket, server):
    refusal("s3://bucket/absent.h5", "s3://bucket/absent.h5: there is no such object", storage_options=bucket.options)
    refusal("s3://absent/*.h5", "s3://absent: there is no such object", storage_options=bucket.options)
    server.fault = lambda number: 403
    asked = []
    server.before_reply = asked.append
    refusal("s3://bucket/a.h5", "access is refused", storage_options=bucket.options | {"endpoint_url": server.url})
    assert asked.count("/bucket/a.h5") == 1


def test_nobody_listens(short_pauses):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refusal(f"http://127.0.0.1:{unused.getsockname()[1]}/a.h5?sig={SECRET}", "the store cannot be reached")


def test_a_missing_extra_is_named(server, monkeypatch):
    for module in ("gcsfs", "gcsfs.core", "s3fs"):
        monkeypatch.setitem(sys.modules, module, None)
    for client in ("gcs", "s3"):
        monkeypatch.delitem(sys.modules, f"batchloom.storage.clients.{client}", raising=False)
    # The options keep a client on the loopback address, should it be imported after all.
    options = {"gs": {"endpoint_url": server.url, "token": "anon"}, "s3": {"endpoint_url": server.url, "anon": True}}
    refusal("gs://bucket/a.h5", "gs://bucket/a.h5: .* `gcs` extra. Run `pip install gcsfs`", storage_options=options)
    refusal("s3://bucket/a.h5", "`s3` extra. Run `pip install s3fs`", storage_options=options)


@pytest.mark.parametrize("store", ["http", "s3"])
def test_an_object_that_changes_is_an_error(server, served, request, store):
    noisy_h5(served / "a.h5", compression=None)
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    root = bucket.upload(served, "changing") if bucket else server.url
    dataset = HDF5Dataset(f"{root}/a.h5", storage_options=bucket and bucket.options)
    all_in_memory = Loader(dataset)
    list(all_in_memory)
    noisy_h5(served / "a.h5", compression=None, first=1)  # of the same size
    if bucket:
        bucket.upload(served, "changing")
    for loader in (all_in_memory, Loader(dataset)):
        with pytest.raises(DataError, match=r"a\.h5: the object was changed"):
            next(iter(loader))


def test_what_refers_to_other_files_is_refused(server, served):
    write_h5(served / "other.h5", x=np.ones(4))
    with h5py.File(served / "a.h5", "w") as file:
        file["x"] = np.zeros(4)
        file["linked"] = h5py.ExternalLink("other.h5", "x")
        file["elsewhere"] = h5py.ExternalLink("other.h5", "z")
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
    for field in ("linked", "elsewhere", "virtual"):
        refusal(f"{server.url}/a.h5", "not followed from a URL", fields=[field])


@pytest.mark.parametrize(
    "target", ["x", "z", "/"], ids=["named_like_an_array_here", "named_like_nothing_here", "a_group"]
)
def test_check_reports_an_external_link_and_goes_on(server, served, capsys, target):
    write_h5(served / "other.h5", x=np.ones(100), z=np.ones(100))
    noisy_h5(served / "a.h5", rows=100)
    with h5py.File(served / "a.h5", "r+") as file:
        file["deep/linked"] = h5py.ExternalLink("other.h5", target)
    assert main(["check", str(served / "a.h5")]) == 0

    assert main(["check", f"{server.url}/a.h5"]) == 1
    assert "a.h5: field 'deep/linked': it is an external link, which is not followed" in capsys.readouterr().out

    (served / "other.h5").unlink()
    assert main(["check", str(served / "a.h5")]) == 1
    assert "'other.h5', which is missing" in capsys.readouterr().out

    with h5py.File(served / "a.h5", "r+") as file:
        file["x"].id.write_direct_chunk((40, 0), b"garbage")
    assert main(["check", f"{server.url}/a.h5"]) == 1
    assert "field 'x': 20 rows cannot be read" in capsys.readouterr().out


def test_a_remote_list_cannot_send_the_login_to_another_server(server, served):
    write_h5(served / "a.h5", y=[1])
    server.password = SECRET
    with RangeServer(served) as other:
        (served / "list.txt").write_text(f"a.h5\n{other.url}/a.h5\n")
        dataset = HDF5Dataset(f"{server.url}/list.txt", storage_options={"http": {"headers": {"X-Key": SECRET}}})
        assert [row["y"] for row in dataset] == [1, 1]
    assert other.requests
    assert SECRET not in other.headers_seen
