"""The folder of cached object code: its place, its permissions, its size and its failures."""

import errno
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import platformdirs
import pytest

from ann_accel.backends.cpu import disk_cache

OBJECTS = [b"first object" * 10, b"second"]
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture
def entry(cache_folder):
    """The file that holds OBJECTS under the key "key"."""
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") == OBJECTS
    (path,) = cache_folder.iterdir()
    return path


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    """An empty working folder, which is also the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path


def test_an_entry_is_found_only_under_its_own_key(entry):
    assert disk_cache.load("other key") is None
    shutil.copy(entry, disk_cache._path("other key"))
    assert disk_cache.load("other key") is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
@pytest.mark.parametrize("setting", [None, ""])
def test_the_default_is_the_users_cache_folder(working_folder, monkeypatch, setting):
    monkeypatch.delenv("ANN_ACCEL_CACHE_DIR")
    if setting is not None:
        monkeypatch.setenv("ANN_ACCEL_CACHE_DIR", setting)
    disk_cache.store("key", OBJECTS)
    assert len(list(working_folder.glob(".cache/ann_accel/cpu/*"))) == 1


@posix_only
@pytest.mark.parametrize("setting", ["a/b", "~/a/b"])
def test_the_variable_moves_the_cache(working_folder, monkeypatch, setting):
    monkeypatch.setenv("ANN_ACCEL_CACHE_DIR", setting)
    disk_cache.store("key", OBJECTS)
    assert len(list(working_folder.glob("a/b/cpu/*"))) == 1


def test_off_writes_nothing(working_folder, monkeypatch):
    monkeypatch.setenv("ANN_ACCEL_CACHE_DIR", "off")
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") is None
    assert list(working_folder.iterdir()) == []


@pytest.mark.parametrize("answer", [Path("~/.cache/ann_accel"), RuntimeError("no home folder")])
def test_without_a_home_folder_nothing_is_written(working_folder, monkeypatch, answer):
    monkeypatch.delenv("ANN_ACCEL_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_path", mock.Mock(side_effect=[answer] * 2))
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") is None
    assert list(working_folder.iterdir()) == []


def test_any_cut_or_changed_byte_is_a_miss_and_is_repaired(entry):
    whole = entry.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            entry.write_bytes(damaged)
            assert disk_cache.load("key") is None
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") == OBJECTS


def test_a_file_in_place_of_the_folder_is_left_alone(cache_folder):
    cache_folder.parent.write_text("mine")
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") is None
    assert cache_folder.parent.read_text() == "mine"


@pytest.mark.parametrize("step", ["tempfile.mkstemp", "os.replace"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_failed_write_leaves_no_file_and_keeps_the_others(entry, step, code):
    with mock.patch(step, side_effect=OSError(code, os.strerror(code))):
        disk_cache.store("other key", OBJECTS)
    assert list(entry.parent.iterdir()) == [entry]


def test_a_read_only_cache_is_still_read(entry):
    with mock.patch("os.utime", side_effect=OSError(errno.EROFS, "Read-only file system")):
        assert disk_cache.load("key") == OBJECTS


@posix_only
def test_only_the_user_has_access_whatever_the_umask(cache_folder):
    umask = os.umask(0)
    try:
        disk_cache.store("key", OBJECTS)
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in (cache_folder, *cache_folder.iterdir())]
    assert modes == [0o700, 0o600]


@posix_only
@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_can_write_is_replaced_and_not_loaded(entry, mode):
    entry.chmod(mode)
    assert disk_cache.load("key") is None
    disk_cache.store("key", OBJECTS)
    assert disk_cache.load("key") == OBJECTS


@posix_only
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(entry, mode):
    entry.parent.chmod(mode)
    disk_cache.store("other key", OBJECTS)
    assert disk_cache.load("key") is None
    assert list(entry.parent.iterdir()) == [entry]


@posix_only
def test_another_users_cache_is_not_used(entry):
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        disk_cache.store("other key", OBJECTS)
        assert disk_cache.load("key") is None
    assert list(entry.parent.iterdir()) == [entry]


def test_the_size_is_bounded_and_the_least_recently_used_files_go_first(entry, monkeypatch):
    size = entry.stat().st_size
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16 * 3 * size)
    abandoned, foreign = entry.with_suffix(".a1b2c3d4"), entry.with_name(f"{entry.name[0]}.txt")
    for path in (abandoned, foreign):
        path.write_bytes(bytes(size))
    for number in range(200):
        for path in entry.parent.iterdir():  # A file's clock may be too coarse to order them.
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert disk_cache.load("key") == OBJECTS
        disk_cache.store(str(number), OBJECTS)
    assert disk_cache.load("199") == OBJECTS
    assert (abandoned.exists(), foreign.exists()) == (False, True)
    foreign.unlink()
    assert sum(path.stat().st_size for path in entry.parent.iterdir()) <= disk_cache.MAX_BYTES


@posix_only
def test_readers_see_whole_entries_while_others_write(entry):
    versions = [[bytes([i]) * 100_000] for i in range(4)]

    def write_and_read(objects):
        disk_cache.store("key", objects)
        return disk_cache.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(seen in versions for seen in pool.map(write_and_read, versions * 25))
    assert list(entry.parent.iterdir()) == [entry]
