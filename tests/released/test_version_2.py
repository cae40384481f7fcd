import gzip
import json

import numpy as np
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
