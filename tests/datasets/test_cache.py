import os

from mmsparse.datasets.cache import cache_dir, fingerprint, write_cache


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
