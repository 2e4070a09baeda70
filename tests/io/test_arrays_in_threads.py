"""Python's parser, which reads NumPy's headers, is used by one reading thread at a time."""

import ast
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmsparse.io import arrays


@pytest.mark.parametrize(
    "read, name",
    [(arrays.read_npy, "a.npy"), (arrays.has_names, "a.npy"), (arrays.read_npz, "a.npz")],
)
def test_headers_are_parsed_one_at_a_time(tmp_path, monkeypatch, read, name):
    np.save(tmp_path / "a.npy", np.ones((5, 3)))
    np.savez(tmp_path / "a.npz", xyz=np.ones((5, 3)))
    parse, inside, crowds = ast.literal_eval, set(), []

    def watched(text):
        inside.add(threading.get_ident())
        time.sleep(0.005)  # lets the other threads run
        crowds.append(len(inside))
        inside.remove(threading.get_ident())
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", watched)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, [tmp_path / name] * 8))
    assert set(crowds) == {1}
