"""Whatever the options, `transform`, `transform_one`, a saved file, SQL and ONNX give the same numbers.

`test_against_oracle.py` and `test_time.py` check that those of `transform` are right.
"""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from gpu_mte import ExportError, load
from gpu_mte.runtimes import python
from tests.export.engines import run_onnx
from tests.export.generated import DATE_KEYS, KEYS, encoders

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_every_runtime_gives_the_same_numbers(engine, tmp_path_factory, data):
    time, has_dates = data.draw(st.sampled_from([None, "argument", "column"])), data.draw(st.booleans())
    encoder, rows = data.draw(encoders(KEYS + DATE_KEYS * has_dates, time))
    expected = np.column_stack(encoder.transform(rows).columns)
    tolerance = 1e-6 if encoder.dtype == "float32" else 1e-10

    def check(found, runtime):
        assert_allclose(found, expected, rtol=tolerance, atol=1e-10, err_msg=runtime)

    encoder.save(path := tmp_path_factory.getbasetemp() / "one_definition.mte")
    loaded = load(path)
    check(np.column_stack(loaded.transform(rows).columns), "saved file")

    for served in encoder, loaded:
        # With a limit of 0, a small encoder is served as one with millions of categories is.
        with patch.object(python, "MOST_IN_DICTIONARIES", data.draw(st.sampled_from([2**17, 0]))):
            singly = [served.transform_one(row) for row in rows.to_pylist()]
        assert list(singly[0]) == list(encoder.get_feature_names_out())
        assert {type(value) for row in singly for value in row.values()} == {float}
        check([list(row.values()) for row in singly], "transform_one")

    exported = data.draw(st.sampled_from([encoder, loaded]))
    check(engine.encode(exported, rows), engine.dialect)
    if time == "column" or any(word in repr([encoder.columns, encoder.crosses]) for word in ("'day'", "'at'")):
        with pytest.raises(ExportError, match=r"'(when|day|at)'"):
            exported.to_onnx()
    else:
        check(features := run_onnx(exported.to_onnx(), rows), "ONNX")
        assert features.dtype == encoder.dtype
