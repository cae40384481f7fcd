"""The real libraries' signatures, to which the doubles bind every call.

`python -m tests.doubles.signatures` rewrites the snapshot. It needs CuPy and cuDF, but no GPU.
"""

import functools
import inspect
import pkgutil
import re
from pathlib import Path

from tests.doubles import ledger

SNAPSHOT = Path(__file__).with_name("signatures.txt")
PARAMETERS = dict(
    re.fullmatch(r"([\w.]+)\((.*)\)", line).groups() for line in SNAPSHOT.read_text().splitlines()
)
DECLARED = set()
"""The names that the doubles define by hand."""


@functools.cache
def signature(name):
    return inspect.signature(eval(f"lambda {PARAMETERS[name]}: None"))


def bind(name, args, kwargs):
    """The call's arguments by their real names. Raises `TypeError` where the real library would."""
    ledger.note_call(name)
    try:
        return signature(name).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{name}({PARAMETERS[name]}): {error}") from None


def like(name):
    """Decorate a function so that it takes only calls that the real one called `name` takes."""
    DECLARED.add(name)

    def decorate(function):
        @functools.wraps(function)
        def checked(*args, **kwargs):
            bind(name, args, kwargs)
            return function(*args, **kwargs)

        return checked

    return decorate


def like_class(name):
    """`like` for a class's constructor and public methods. Its properties must exist on the real one."""

    def decorate(cls):
        for attribute in dir(cls):
            member, full_name = inspect.getattr_static(cls, attribute), f"{name}.{attribute}"
            if attribute.startswith("_") and attribute != "__init__":
                continue
            if isinstance(member, classmethod):
                setattr(cls, attribute, classmethod(like(full_name)(member.__func__)))
            elif inspect.isfunction(member):
                setattr(cls, attribute, like(full_name)(inspect.unwrap(member)))
            elif isinstance(member, property):
                DECLARED.add(full_name)
        return cls

    return decorate


def read_real(name):
    """The installed library's parameter list for `name`, with each default as `...`; empty for a property."""
    real = pkgutil.resolve_name(name)
    if name.endswith(".__init__") and not inspect.isfunction(real):
        return "self, " + _from_docstring(pkgutil.resolve_name(name.removesuffix(".__init__")))
    if not callable(real):
        return ""
    try:
        parameters = inspect.signature(real).parameters.values()
    except ValueError:
        return _from_docstring(real)
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters
    ]
    text = str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "...")
    return f"cls, {text}" if inspect.ismethod(real) else text


def _from_docstring(real):
    """Cython and ufuncs put the signature, with C types, on the docstring's last opening line."""
    lines = re.findall(r"^[\w.]+\((.*?)\)(?: ->.*)?$", real.__doc__ or "", re.MULTILINE)
    if not lines:
        raise ValueError(f"{real} documents no signature")
    parts = re.sub(r"\[.*?\]|\(.*?\)|\\", "", lines[min(1, len(lines) - 1)]).split(",")
    names = [re.split("[:=]", part)[0].split()[-1] + "=..." * ("=" in part) for part in parts if part.strip()]
    return ", ".join(names)


def main():
    from tests.doubles import cudf, cupy  # noqa: F401
    from tests.doubles.signatures import DECLARED

    SNAPSHOT.write_text("".join(f"{name}({read_real(name)})\n" for name in sorted(DECLARED)))


if __name__ == "__main__":
    main()
