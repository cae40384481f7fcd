"""Files of format 1 and pickles of commit 4b27523 open, and give what they gave then."""

import gzip
import json
import pickle

import numpy as np
import pytest
from sklearn.base import clone

from gpu_mte import TargetEncoder, load
from tests.released.cases import CASES, FILES, observe, served_rows, unpickle

OUTPUTS = json.loads(gzip.decompress((FILES / "outputs.json.gz").read_bytes()))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


OPENERS = {
    "file": lambda name: load(FILES / f"{name}.mte"),
    "pickle": unpickle,
}


def assert_as_recorded(encoder, case, recorded, has_new_rows=False):
    seen = observe(encoder, case)
    assert seen["facts"] == recorded["facts"]
    for name, numbers in recorded["numbers"].items():
        if has_new_rows and "sample_weight" in case.sides and name in ("transform", "table"):
            # The release added weights to the counts, where new rows now add 1 each.
            is_count = [feature.endswith(("_count", "_frequency")) for feature in seen["facts"]["names"]]
            kept = ~np.array(is_count) if name == "transform" else slice(0)
            numbers, seen["numbers"][name] = (np.array(own)[..., kept] for own in (numbers, seen["numbers"][name]))
        np.testing.assert_allclose(seen["numbers"][name], numbers, rtol=1e-9, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("name", CASES)
def test_an_encoder_serves_and_learns_as_it_did(name, opener):
    case, recorded, encoder = CASES[name], OUTPUTS["encoders"][name], OPENERS[opener](name)
    assert type(encoder) is TargetEncoder
    assert_as_recorded(encoder, case, recorded["before"])
    for row, expected in zip(served_rows(case), recorded.get("one", ()), strict="one" in recorded):
        assert encoder.transform_one(row) == pytest.approx(expected, rel=1e-9, nan_ok=True)
    if case.takes_batches:
        assert_as_recorded(encoder.partial_fit(**case.arguments("further")), case, recorded["after"], has_new_rows=True)


@pytest.mark.parametrize("opener", ["file", "pickle"])
@pytest.mark.parametrize("name", CASES)
def test_an_encoder_keeps_its_parameters_and_can_be_stored_again(name, opener, tmp_path):
    case, encoder = CASES[name], OPENERS[opener](name)
    with np.printoptions(legacy="1.25"):  # Shows np.int64(1) as 1.
        assert repr(clone(encoder)) == repr(TargetEncoder(**case.params))
    encoder.save(tmp_path / "again.mte")
    for again in (load(tmp_path / "again.mte"), pickle.loads(pickle.dumps(encoder))):
        assert_as_recorded(again, case, OUTPUTS["encoders"][name]["before"])


@pytest.mark.parametrize("name", ["crosses", "classes", "weights", "decay"])
def test_a_released_encoder_merges_with_a_new_one(name):
    case = CASES[name]
    merged = OPENERS["file"](name).merge(TargetEncoder(**case.params).fit(**case.arguments("further")))
    assert_as_recorded(merged, case, OUTPUTS["encoders"][name]["after"], has_new_rows=True)


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize(("hour", "cause"), [(99, "handle_unknown"), (None, "handle_missing")])
def test_the_error_policies_still_refuse(opener, hour, cause):
    with pytest.raises(ValueError, match=cause):
        OPENERS[opener]("errors").transform(CASES["errors"].X("first").assign(hour=hour))


@pytest.mark.parametrize("name", OUTPUTS["unfitted"])
def test_an_unfitted_pickle_fits_as_it_did(name):
    encoded = unpickle(f"unfitted-{name}").fit_transform(**CASES["defaults"].arguments("first"))
    expected = np.array(OUTPUTS["unfitted"][name])
    expected[:, 1::2] -= 1  # The release's counts took in the row itself.
    np.testing.assert_allclose(encoded, expected, rtol=1e-9)


def test_a_pickle_made_between_batches_holds_them_all():
    assert_as_recorded(unpickle("batches"), CASES["crosses"], OUTPUTS["batches"])


def test_a_pickled_pipeline_transforms_as_it_did():
    encoded = unpickle("pipeline").transform(CASES["defaults"].X("new"))
    np.testing.assert_allclose(encoded, OUTPUTS["pipeline"], rtol=1e-9)
