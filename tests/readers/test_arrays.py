import gzip
import io
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from hogwild import InputError
from hogwild.readers.idx import read_idx
from hogwild.readers.npz import read_npz
from tests.properties import damaged, seeded

X = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
CODES = {"u1": 8, "i1": 9, ">i2": 11, ">i4": 12, ">f4": 13, ">f8": 14}


def idx_header(shape, code=8):
    return bytes([0, 0, code, len(shape)]) + np.array(shape, ">u4").tobytes()


def npz_bytes(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


@seeded
@given(data=st.data(), dtype=st.sampled_from(list(CODES)), pack=st.sampled_from([bytes, gzip.compress]))
def test_any_idx_array_reads_back(tmp_path, data, dtype, pack):
    array = data.draw(numpy_st.arrays(dtype, numpy_st.array_shapes(max_dims=4, max_side=2)))
    (tmp_path / "a").write_bytes(pack(idx_header(array.shape, CODES[dtype]) + array.tobytes()))
    read = read_idx(tmp_path / "a")
    assert read.dtype.isnative
    np.testing.assert_array_equal(read, array)


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (gzip.compress(idx_header(X.shape) + X.tobytes(), mtime=0), read_idx),
        (npz_bytes(x=X), lambda path: read_npz(path, ["x"])["x"]),
    ],
    ids=["idx", "npz"],
)
@seeded
@given(data=st.data())
def test_damage_is_named_and_never_changes_a_value(tmp_path, content, read, data):
    (tmp_path / "broken").write_bytes(data.draw(damaged(content)))
    try:
        np.testing.assert_array_equal(read(tmp_path / "broken"), X, strict=True)
    except InputError as error:
        assert "broken" in str(error)


def test_an_array_that_cannot_fit_is_refused_by_its_header(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(idx_header((2**31, 2**10, 2**10)))
    with pytest.raises(InputError, match="of memory is free"):
        read_idx(tmp_path / "a")
    (tmp_path / "a.npz").write_bytes(npz_bytes(small=X, large=np.zeros(17 << 20, np.uint8)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 20))
    assert read_npz(tmp_path / "a.npz", ["small"]).keys() == {"small"}
    with pytest.raises(InputError, match=r"large\.npy takes 17\.0 MB, and 1\.0 MB"):
        read_npz(tmp_path / "a.npz", ["large"])


def test_what_an_npz_file_lacks_is_named(tmp_path):
    (tmp_path / "a.npz").write_bytes(npz_bytes(x=X, words=np.array(["a"])))
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("a.png", "")
    for name, keys, message in [
        ("a.npz", ["x", "y"], "lacks y"),
        ("a.npz", ["words"], "words is of type"),
        ("photos.zip", ["x"], "Unpack it"),
        ("none.npz", ["x"], "No such file"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            read_npz(tmp_path / name, keys)
