import gzip
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from gpu_mte import load
from tests.released.cases import unpickle
from tests.released.version_2 import ENCODERS, FILES, observe

OUTPUTS = json.loads(gzip.decompress((FILES / "outputs.json.gz").read_bytes()))
# The new rows bring days and titles that training did not have.
pytestmark = pytest.mark.filterwarnings(
    "ignore::gpu_mte.DataWarning", "ignore::sklearn.exceptions.InconsistentVersionWarning"
)


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("is_pickle", [False, True])
def test_an_encoder_gives_what_it_gave_before_it_was_stored(name, is_pickle):
    seen = observe(name, unpickle(name) if is_pickle else load(FILES / f"{name}.mte"))
    assert seen["names"] == OUTPUTS[name]["names"]
    np.testing.assert_allclose(seen["values"], OUTPUTS[name]["values"], rtol=1e-9, atol=1e-12)


def test_a_file_whose_first_label_is_still_to_come_serves_nan_until_then():
    """It was fitted on the keys a, a, b at the times 1, 2, 3, with the labels 1, 0, 1 and a delay of 10."""
    loaded = load(FILES.parent / "no_label_yet.mte")
    for encoder in (loaded, pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(encoder.transform(pd.DataFrame({"k": "a", "t": [4, 11]}))["k"], [np.nan, 1])
        assert np.isnan(encoder.transform_one({"k": "a", "t": 4})["k"])
