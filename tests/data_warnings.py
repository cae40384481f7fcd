import inspect

import pytest

from gpu_mte import DataWarning


def only_warning(call, match):
    """The result of a call that must give just one warning, which points at the calling test's file."""
    with pytest.warns(DataWarning, match=match) as caught:
        result = call()
    assert [warning.filename for warning in caught] == [inspect.currentframe().f_back.f_code.co_filename]
    return result
