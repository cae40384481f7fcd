"""cuDF's real signatures, to which the double binds every call.

`python -m tests.doubles.signatures` rewrites the snapshot. It needs cuDF, but no GPU.
"""

import argparse
import functools
import inspect
import pkgutil
import re
import sys
from pathlib import Path

from tests.emulator import ledger

SNAPSHOT = Path(__file__).with_name("signatures.txt")
PARAMETERS = dict(re.fullmatch(r"([\w.]+)\((.*)\)", line).groups() for line in SNAPSHOT.read_text().splitlines())
DECLARED = set()
"""The names that the double defines."""


@functools.cache
def _parse(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def bind(name, args, kwargs):
    """The call's arguments by their real names. Raises `TypeError` where the real library would."""
    ledger.note_call(name)
    try:
        return _parse(PARAMETERS[name]).bind(*args, **kwargs).arguments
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
                assert not PARAMETERS.get(full_name), f"{full_name} is a method"
                DECLARED.add(full_name)
        return cls

    return decorate


def read_real(name):
    """The installed library's parameter list for `name`, with each default as `...`; empty for a property."""
    real = pkgutil.resolve_name(name)
    if name.endswith(".__init__") and not inspect.isfunction(real):
        return "self, " + read_real(name.removesuffix(".__init__"))
    if not callable(real):
        return ""
    try:
        parameters = inspect.signature(real).parameters.values()
    except ValueError:
        return _from_docstring(real)
    bare = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    text = str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "...")
    return f"cls, {text}" if inspect.ismethod(real) else text


def _from_docstring(real):
    """Cython puts the signature, with C types, on the docstring's last opening line."""
    lines = re.findall(r"^[\w.]+\((.*?)\)(?: ->.*)?$", real.__doc__ or "", re.MULTILINE)
    if not lines:
        raise ValueError(f"{real} documents no signature")
    parts = re.sub(r"\[.*?\]|\(.*?\)|\\", "", lines[min(1, len(lines) - 1)]).split(",")
    names = [re.split("[:=]", part)[0].split()[-1] + "=..." * ("=" in part) for part in parts if part.strip()]
    return ", ".join(names)


def still_accepts(recorded, installed):
    """Whether every call that fits the parameter list `recorded` means the same to `installed`."""
    old, new = (list(_parse(text).parameters.values()) for text in (recorded, installed))
    in_order = [p for p in old if p.kind < p.KEYWORD_ONLY]
    added = [p for p in new if p not in old and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return (
        new[: len(in_order)] == in_order and all(p in new for p in old) and all(p.default is not p.empty for p in added)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare it with the installed cuDF instead")
    if parser.parse_args().check:
        real = {name: read_real(name) for name in PARAMETERS}
        changed = [f"{name}({now})" for name, now in real.items() if not still_accepts(PARAMETERS[name], now)]
        sys.exit("Changed in the installed library:\n" + "\n".join(changed) if changed else 0)
    from tests.doubles import cudf, signatures  # noqa: F401

    SNAPSHOT.write_text("".join(f"{name}({read_real(name)})\n" for name in sorted(signatures.DECLARED)))


if __name__ == "__main__":
    main()
