"""Splitters with about as many splits as rows, or far more, never take a pass over the rows for each."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import LeaveOneGroupOut, LeavePGroupsOut, LeavePOut

from gpu_mte import JointEncoder, MemoryLimitError, TargetEncoder

ROWS = np.arange(20_000)


@pytest.mark.parametrize("kind", [TargetEncoder, JointEncoder])
@pytest.mark.parametrize(("cv", "groups"), [(LeavePOut(2), None), (LeavePOut(50), None), (LeavePGroupsOut(2), ROWS)])
def test_a_splitter_that_tests_rows_again_is_refused_at_its_first_repeat(kind, cv, groups):
    with pytest.raises(ValueError, match=r"exactly once, but split 1 repeats row 0\. Use a K-fold"):
        kind(cv=cv, backend="numpy").fit_transform(ROWS % 7, ROWS % 2, groups=groups)


def test_leaving_p_of_one_out_is_leave_one_out(monkeypatch):
    monkeypatch.setattr(LeavePOut, "split", None)
    with pytest.warns(UserWarning, match="Leave-one-out"):
        encoded = TargetEncoder(cv=LeavePOut(1), smooth=0).fit_transform(list("aaaa"), [1, 0, 1, 0])
    assert_allclose(encoded[:, 0], [1 / 3, 2 / 3, 1 / 3, 2 / 3])


@pytest.mark.parametrize("n_groups", [3, 90])
def test_leaving_one_group_out_gives_the_folds_of_its_own_splits(monkeypatch, n_groups):
    rng = np.random.default_rng(0)
    keys, y, groups = rng.integers(0, 9, 400), rng.random(400), rng.integers(0, n_groups, 400).astype(str)
    expected = TargetEncoder(cv=list(LeaveOneGroupOut().split(keys, y, groups))).fit_transform(keys, y)
    monkeypatch.setattr(LeaveOneGroupOut, "split", None)
    assert_allclose(TargetEncoder(cv=LeaveOneGroupOut()).fit_transform(keys, y, groups=groups), expected)


def test_lists_of_training_rows_are_counted_against_the_memory(monkeypatch):
    monkeypatch.setattr("gpu_mte.limits._host_memory_limit", lambda: 2**26)
    purged = ((ROWS[abs(ROWS - row) > 1], [row]) for row in ROWS)
    with pytest.raises(MemoryLimitError, match=r"lists of training rows .* fewer splits"):
        TargetEncoder(cv=purged).fit_transform(ROWS % 7, ROWS % 2)
