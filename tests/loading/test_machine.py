"""The default number of threads."""

import os

from batchloom.loading.machine import default_threads, least_quota


def test_threads_follow_affinity_quota_and_ranks(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("300000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "member").write_text("0::/job/step\n")
    assert least_quota(tmp_path, tmp_path / "member") == 3
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("150000\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert least_quota(tmp_path, tmp_path / "member") == 1.5
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12))
    monkeypatch.setattr("batchloom.loading.machine.cpu_quota", lambda: 100)
    assert [default_threads(ranks) for ranks in (1, 4, 24)] == [12, 3, 1]
    monkeypatch.setattr("batchloom.loading.machine.cpu_quota", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert default_threads() == 2
