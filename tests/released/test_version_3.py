import json

import numpy as np
import pytest

from gpu_mte import load
from tests.released import version_2
from tests.released.version_3 import ENCODERS, FILES, observe, rows

pytestmark = pytest.mark.filterwarnings("ignore::gpu_mte.DataWarning")


@pytest.mark.parametrize("name", ENCODERS)
def test_a_file_gives_what_its_encoder_gave_before_it_was_saved(name):
    recorded = json.loads((FILES / "outputs.json").read_text())[name]
    np.testing.assert_allclose(observe(name, load(FILES / f"{name}.mte")), recorded, rtol=1e-9, atol=1e-12)


def test_only_a_file_of_an_earlier_format_serves_rows_from_before_its_time():
    with pytest.raises(ValueError, match="earlier"):
        load(FILES / "in_time.mte").transform(rows("first"))
    assert len(load(version_2.FILES / "waiting_labels.mte").transform(version_2.rows("first"))) == 60
