import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from gpu_mte import TableEncoder, TargetEncoder, load
from gpu_mte.__main__ import main
from gpu_mte.batches import files

KEYS = ["city", "user"]
ENCODE = "encode in out --target amount --columns city,user"


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)


def everything(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("output", ["out", "out.parquet"])
def test_encode_and_apply(visits, output, capsys):
    options = "--target amount --columns city,user --cross city,user --stats mean,count --fold-ids fold --smooth 3"
    assert main(f"encode in {output} {options} --weight weight --backend numpy --save e.mte".split()) == 0
    assert "3.00k/3.00k" in capsys.readouterr().err
    encoder = TargetEncoder(KEYS, crosses=[KEYS], stats=["mean", "count"], smooth=3, remainder="keep")
    rows = pq.read_table("in")
    expected = encoder.fit_transform(rows, "amount", fold_ids="fold", sample_weight="weight")
    pd.testing.assert_frame_equal(pq.read_table(output).to_pandas(), expected.to_pandas())

    assert main(["apply", "e.mte", "in/1.parquet", "new", "--quiet"]) == 0
    assert capsys.readouterr().err == ""
    pd.testing.assert_frame_equal(pq.read_table("new").to_pandas(), encoder.transform(rows[1000:2000]).to_pandas())
    assert load("e.mte").transform_one({"city": "a", "user": 1}) == pytest.approx(
        encoder.transform_one({"city": "a", "user": 1})
    )


@pytest.mark.parametrize("encoder", [TargetEncoder(KEYS), TargetEncoder(KEYS, remainder="passthrough"), TableEncoder()])
def test_apply_keeps_the_input_whatever_the_encoder(visits, encoder):
    features = encoder.set_output(transform="pandas").fit_transform(visits[[*KEYS, "at"]], visits["amount"])
    encoder.save("e.mte")
    main(["apply", "e.mte", "in", "out"])
    written, expected = pd.read_parquet("out"), encoder.transform(visits)
    pd.testing.assert_frame_equal(written[list(visits)], pd.read_parquet("in"))
    added = written.drop(columns=list(visits))
    assert len(added.columns) >= 2
    assert_allclose(added, expected[[name.removesuffix("_encoded") for name in added]])
    assert set(features) - {"at"} <= {name.removesuffix("_encoded") for name in added}


def test_files_as_other_tools_write_them(tmp_path):
    for day, note in (1, [None] * 50), (2, ["x"] * 50):  # A column without a value has the type null in its file.
        (tmp_path / f"log/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"note": note, "y": np.arange(50) % 2}), tmp_path / f"log/day={day}/0.parquet")
    (tmp_path / "log/_SUCCESS").touch()
    main(["encode", "log", "out.parquet", "--target", "y"])
    written = pq.read_table("out.parquet")
    assert written.column_names == ["note", "y", "day", "note_mean", "day_mean"]
    assert written["note"].to_pylist() == [None] * 50 + ["x"] * 50


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("encode in", "required"),
        ("encrypt in out", "invalid choice"),
        (f"{ENCODE} --backend tpu", "invalid choice"),
        (f"{ENCODE} --folds 1", "--folds must be a fold count"),
        (f"{ENCODE} --smooth much", "smooth must be"),
        (f"{ENCODE} --stats median", "Medians"),
        (f"{ENCODE} --save in/0.parquet", "would change in"),
        (f"{ENCODE} --save out", "would change out"),
        (f"{ENCODE} --save absent/e.mte", "folder does not exist"),
        ("encode in out --target label --fold-ids label", "--fold-ids names the target"),
        ("encode in out --target label --groups label", "groups names the target"),
        ("encode in out --target clicks", "no column 'clicks'"),
        ("encode in out --target amount --columns town", "'town'"),
        ("encode absent out --target y", "does not exist"),
        ("encode notes.txt out --target y", "Parquet"),
        ("encode in in --target amount", "would change in"),
        ("encode in in/out --target amount", "would change in"),
        ("encode in link --target amount", "would change in"),
        ("encode in/0.parquet in/../in/0.parquet --target amount", "would change"),
        ("encode in notes.txt --target amount", "exists already"),
        ("apply notes.txt in out", "notes.txt"),
        ("apply absent.mte in out", "absent.mte"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(tmp_path, capsys, command, message):
    (tmp_path / "notes.txt").write_text("These are neither rows nor an encoder.")
    (tmp_path / "link").symlink_to("in")
    before = everything(tmp_path)
    with pytest.raises(SystemExit) as exit:
        main([*command.split(), "--quiet"])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert exit.value.code in (1, 2)
    assert everything(tmp_path) == before


@pytest.mark.parametrize("how", ["full disk", signal.SIGINT, signal.SIGTERM])
def test_a_run_that_stops_leaves_nothing(tmp_path, monkeypatch, request, how):
    write = pq.write_table

    def fail(table, path, **options):
        write(table, path, **options)
        if path.name == "part-000003.parquet" and how == "full disk":
            raise OSError("No space left on device")
        if path.name == "part-000003.parquet":
            os.kill(os.getpid(), how)

    monkeypatch.setattr(files.pq, "write_table", fail)
    # A shell starts a background job with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    before = everything(tmp_path)
    with pytest.raises(SystemExit) as exit:
        main(f"{ENCODE} --save e.mte".split())
    assert exit.value.code == (1 if how == "full disk" else 130)
    assert everything(tmp_path) == before


def test_the_help_in_a_new_process():
    text = subprocess.check_output(
        [sys.executable, "-m", "gpu_mte", "encode", "--help"], text=True, cwd=files.Path(files.__file__).parents[2]
    )
    assert all(word in text for word in ("IN", "OUT", "--target", "--backend", "example: gpu-mte encode"))


def test_files_are_read_in_natural_order_and_each_must_have_the_keys(tmp_path, capsys):
    (tmp_path / "parts").mkdir()
    for number in range(12):
        pq.write_table(pa.table({"k": [number] * 9, "y": np.arange(9) % 2}), tmp_path / f"parts/part.{number}.parquet")
    main(["encode", "parts", "out", "--target", "y", "--save", "e.mte"])
    assert pd.read_parquet("out")["k"].is_monotonic_increasing
    pq.write_table(pa.table({"y": [1]}), tmp_path / "parts/part.12.parquet")
    for command in "apply e.mte parts new", "encode parts new --target y":
        with pytest.raises(SystemExit):
            main(command.split())
        assert "part.12.parquet lacks the column 'k'" in capsys.readouterr().err


def test_a_stored_pandas_index_is_no_key_and_hides_no_copies(capsys):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"user": rng.integers(0, 2000, 6000), "item": rng.integers(0, 900, 6000)})
    rows.assign(y=rng.random(6000) < 0.1).sample(frac=1, random_state=0).to_parquet("shuffled.parquet")
    main(["encode", "shuffled.parquet", "out", "--target", "y", "--save", "e.mte"])
    assert list(load("e.mte").transform_one({"user": 1, "item": 1})) == ["user_mean", "item_mean"]
    resampled = pd.read_parquet("shuffled.parquet").sample(9000, replace=True, random_state=0)
    resampled.set_axis(rng.permutation(9000)).to_parquet("copies.parquet")
    with pytest.raises(SystemExit):
        main(["encode", "copies.parquet", "new", "--target", "y"])
    assert "set --copies keep" in capsys.readouterr().err
