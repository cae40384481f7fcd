import gzip
import json

import numpy as np
import pytest

from gpu_mte import load
from tests.released.version_2 import ENCODERS, FILES, observe

OUTPUTS = json.loads(gzip.decompress((FILES / "outputs.json.gz").read_bytes()))
# The new rows bring days and titles that training did not have.
pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")


@pytest.mark.parametrize("name", ENCODERS)
def test_a_file_gives_what_its_encoder_gave_before_it_was_saved(name):
    seen = observe(name, load(FILES / f"{name}.mte"))
    assert seen["names"] == OUTPUTS[name]["names"]
    np.testing.assert_allclose(seen["values"], OUTPUTS[name]["values"], rtol=1e-9, atol=1e-12)
