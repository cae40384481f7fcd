"""The benchmark of shipping, at a tiny size."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import shipping


@pytest.mark.slow
def test_each_part_fills_its_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(shipping, "_in_a_new_process", lambda function, *arguments: function(*arguments))
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(0, 12, (400, 3)), columns=list("abc"))
    y = pd.Series(rng.random(400) < X["a"] / 12, name="y")
    shipping.size_and_memory(X, y, 3, tmp_path)
    shipping.cost_of_pruning(X, y, 2, tmp_path)
    shipping.lazy_memory(2000, tmp_path)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    n_categories = sum(len(X.drop_duplicates(list(key))) for key in ["a", "b", "c", "ab", "ac", "bc", "abc"])
    assert rows[1][:2] == ["no", f"{n_categories:,}"]
    assert rows[5][2] == rows[5][3]  # With nothing pruned, both ways score alike.
    assert len(pd.read_parquet(tmp_path / "features.parquet")) == 8000
    shipping.few_rows(2000)
    shipping.start_up(2000, tmp_path)
    assert len([line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]) == 8 + 4 + 3
