import os

import pytest

from mmsparse.utils.files import atomic_write, cache_dir, fingerprint, write_cache


def test_atomic_write_replaces_the_file_only_at_the_end(tmp_path):
    path = tmp_path / "new" / "file"
    for content in (b"first", b"second"):
        with atomic_write(path) as file:
            file.write(content)
            file.flush()
            assert not path.exists() or path.read_bytes() == b"first"
        assert path.read_bytes() == content


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_writing_a_cache_clears_away_only_abandoned_halves(tmp_path):
    names = [".a.npz.0123abcd.partial", ".b.npz.0123abcd.partial", "old.npz"]
    for name in names:
        (tmp_path / name).touch()
    for name in names[::2]:
        os.utime(tmp_path / name, (1, 1))
    with write_cache(tmp_path / "new.npz"):
        pass
    assert set(os.listdir(tmp_path)) == {*names[1:], "new.npz"}


def test_cache_dir_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("MMSPARSE_CACHE", str(tmp_path))
    assert cache_dir() == tmp_path
    monkeypatch.delenv("MMSPARSE_CACHE")
    assert "mmsparse" in cache_dir().parts


def test_fingerprint_notices_a_rewrite_of_the_same_size(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"one")
    os.utime(path, (1, 1))
    before = fingerprint([path])
    assert fingerprint([path]) == before
    path.write_bytes(b"two")
    assert fingerprint([path]) != before
