import datetime as dt
import io
import os
import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import StratifiedKFold

from gpu_mte import Expanding, TargetEncoder, load
from gpu_mte.storage.container import read_container, write_container

FIXTURES = Path(__file__).parent / "fixtures"

X = pd.DataFrame(
    {
        "text": ["a", "a", "b", None, "b", "a"],
        7: [2**60, 2**60 + 1, 5, 5, 5, 2**60],
        ("nested", 1): [0.5, np.nan, 0.5, 1.5, 1.5, 1.5],
        "flag": [True, False, True, True, False, False],
        "day": pd.to_datetime(["2024-01-01", "2024-01-02"] * 3).tz_localize("Europe/Oslo"),
        "money": [Decimal("1.10"), Decimal("2")] * 3,
        "raw": [b"\x00", b"\xff"] * 3,
        "nothing": [None] * 6,
    }
)
AMOUNTS = 1e9 + np.array([1.0, 2, 4, 8, 16, 32])
LABELS = list("pqrpqq")


@pytest.fixture
def path(tmp_path):
    TargetEncoder().fit(X, LABELS).save(tmp_path / "encoder.mte")
    return tmp_path / "encoder.mte"


@pytest.mark.parametrize(
    ("params", "y", "extras"),
    [
        ({"crosses": [("text", 7, "flag")], "stats": ["mean", "logit", "count"]}, LABELS, {}),
        ({"stats": ["std", "q0.9"], "dtype": "float32", "handle_missing": "nan", "prior": 3}, AMOUNTS, {}),
        ({"columns": ["text"], "categories": [["b", "z", None]], "remainder": "passthrough"}, LABELS, {}),
        (
            {"cv": Expanding(dt.timedelta(hours=1), dt.timedelta(days=2)), "smooth": "auto"},
            pd.DataFrame({"u": AMOUNTS, "v": LABELS}),
            {"time": "day"},
        ),
    ],
)
def test_round_trip(backend, tmp_path, params, y, extras):
    encoder = TargetEncoder(backend=backend, **params).fit(X, y, **extras)
    encoder.save(tmp_path / "encoder.mte")
    loaded = load(tmp_path / "encoder.mte")
    assert loaded.get_params() | {"backend": backend} == encoder.get_params()
    assert loaded.backend_ == backend
    for name in ("numpy", "numba", backend):
        pd.testing.assert_frame_equal(loaded.set_params(backend=name).transform(X), encoder.transform(X), rtol=1e-14)
    if "q0.9" not in encoder.stats:
        more = [one.partial_fit(X[::-1], y, **extras).transform(X) for one in (loaded, encoder)]
        pd.testing.assert_frame_equal(*more, rtol=1e-12)


def test_a_splitter_and_set_output_are_saved(tmp_path):
    encoder = TargetEncoder(cv=StratifiedKFold(2, shuffle=True, random_state=4)).set_output(transform="pandas")
    keys, y = np.arange(40) % 7, np.arange(40) % 2
    expected = encoder.fit_transform(keys, y)
    encoder.save(tmp_path / "e")
    pd.testing.assert_frame_equal(clone(load(tmp_path / "e")).fit_transform(keys, y), expected)


def test_pairs_are_not_saved_and_say_so(tmp_path):
    TargetEncoder(cv=[([0], [1]), ([1], [0])], smooth=0).fit(["a", "b"], [1.0, 2]).save(tmp_path / "e")
    loaded = load(tmp_path / "e")
    assert loaded.partial_fit(["b"], [4.0]).transform(["b"]) == 3
    with pytest.raises(ValueError, match="cv was not saved"):
        loaded.fit_transform(["a", "b"], [1.0, 2])


def test_version_1_still_opens():
    """Fitted on city a,a,b,None; hour 1,2,1,1; y 1,0,1,1, with smooth=2, a cross and counts."""
    encoder = load(FIXTURES / "version-1.mte")
    assert encoder.transform_one({"city": "a", "hour": 2}) == pytest.approx(
        {
            "city": 0.625,
            "city_count": 2,
            "hour": 0.5,
            "hour_count": 1,
            "city_x_hour": 0.375,
            "city_x_hour_count": 1,
        }
    )
    encoder.partial_fit(pd.DataFrame({"city": ["a"], "hour": [3]}), [0])
    assert_allclose(encoder.encodings_[0], [2.2 / 5, 2.2 / 3, 2.2 / 3])


def test_files_objects_and_bytes_serve_as_paths_do(path):
    encoder, stream = load(path), io.BytesIO()
    encoder.save(stream)
    stream.seek(0)
    with path.open("rb") as file:
        for source in (file, stream, stream.getvalue(), memoryview(stream.getvalue())):
            pd.testing.assert_frame_equal(load(source).transform(X), encoder.transform(X))
        assert not file.closed
    with pytest.raises(TypeError, match="binary mode"):
        load(io.StringIO())
    with pytest.raises(TypeError, match="binary mode"):
        encoder.save(io.StringIO())


def test_every_cut_is_refused(path):
    data = path.read_bytes()
    for length in (0, 3, 20, 56, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut short"):
            load(path)


def test_every_altered_byte_is_refused(path):
    data = path.read_bytes()
    for position in [*range(60), *range(60, len(data), 97)]:
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(ValueError, match="checksum" if position >= 24 else str(path.name)):
            load(path)


def test_newer_and_foreign_files_are_refused(path):
    data = path.read_bytes()
    path.write_bytes(data[:8] + b"\x04" + data[9:])
    with pytest.raises(ValueError, match=r"version 4, newer .* Upgrade"):
        load(path)
    path.write_bytes(pickle.dumps(TargetEncoder()))
    with pytest.raises(ValueError, match="not a gpu_mte file"):
        load(path)


def test_tables_that_do_not_fit_each_other_are_refused(path):
    header, arrays = read_container(path)
    write_container(path, header, {**arrays, "key1/values0": pa.array(list("abcdef"), pa.large_string())})
    with pytest.raises(ValueError, match="inconsistent"):
        load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    before = path.read_bytes()
    with pytest.raises(NotFittedError):
        TargetEncoder().save(path)
    with pytest.raises(TypeError, match="Cannot save the name"):
        TargetEncoder().fit(pd.DataFrame({dt.date(2024, 1, 1): [1]}), [1.0]).save(path)

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        TargetEncoder().fit(["a"], [1.0]).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_pickle_opens_where_there_is_no_gpu(backend, tmp_path):
    encoder = TargetEncoder(smooth=0, backend=backend).fit(list("aab"), [1.0, 2, 4])
    encoder.transform(["a"])  # Builds lookups, which must not be pickled.
    (tmp_path / "pickle").write_bytes(pickle.dumps(encoder))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).transform(['a', 'b']).ravel())"
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "pickle"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "[1.5 4. ]", result.stderr


def test_fixed_categories_of_bins_go_on_after_loading(tmp_path):
    bins = pd.cut([1, 2], [0, 1, 2])
    TargetEncoder(smooth=0, categories=[bins.categories]).fit(bins, [1.0, 2]).save(tmp_path / "e")
    assert_allclose(load(tmp_path / "e").partial_fit(bins, [3.0, 4]).transform(bins), [[2], [3]])
