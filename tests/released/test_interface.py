"""A call that the first release accepted still binds in the same way. Additions pass, and breaks fail."""

import json
from pkgutil import resolve_name

import pytest

from tests.released.cases import FILES, parameters_of

INTERFACE = json.loads((FILES / "interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(released, current):
    """The names of the parameters that would make an old call fail or mean something else."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(current)}
    broken = []
    for position, (name, kind, default) in enumerate(released):
        if name not in now:
            broken.append(name)
            continue
        new_position, new_kind, new_default = now.pop(name)
        moved = kind in POSITIONAL and new_position != position
        narrowed = new_kind not in (kind, "POSITIONAL_OR_KEYWORD")
        if moved or narrowed or default not in (None, new_default):
            broken.append(name)
    return broken + [name for name, (_, kind, default) in now.items() if default is None and "VAR" not in kind]


@pytest.mark.parametrize("path", INTERFACE)
def test_a_released_name_is_found_and_takes_its_old_arguments(path):
    found = resolve_name(path)
    if INTERFACE[path] is not None:
        assert breaks(INTERFACE[path], parameters_of(found)) == []


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: None, []),
        (lambda a=0, b=1, c=2, **more: None, []),
        (lambda a, new=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, /, b=1, *, c=2: None, ["a"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b, *, c=2: None, ["b"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, new: None, ["new"]),
    ],
)
def test_only_a_break_counts_as_one(changed, broken):
    assert breaks(parameters_of(lambda a, b=1, *, c=2: None), parameters_of(changed)) == broken
