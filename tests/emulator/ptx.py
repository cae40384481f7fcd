"""A kernel's PTX, as NVRTC writes it, turned into C. `instructions.py` has the single statements."""

import re

from tests.emulator.instructions import bits, elements, identifier, to_c

_IGNORED = re.compile(
    r"//.*|^\s*\.(version|target|address_size|loc|file|pragma|maxntid|minnctapersm|maxnreg)\b.*", re.M
)
_TOP_LEVEL = re.compile(
    r"""(?P<linkage>(?:\.\w+\s+)*?) \.(?P<kind>entry|func) \s* (?P<result>\([^)]*\))? \s* (?P<name>[\w$]+) \s*
        (?P<parameters>\([^)]*\))? \s* (?:\.noreturn\s*)? (?: ; | \{ (?P<body>.*?) ^\} (?=\s*(?:^\.|\s\.\w+\s+\.|\Z)) )
      | (?P<variable>\.[^;]+);""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_IN_A_BODY = re.compile(r"(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^\s;][^;]*);")
_VARIABLE = re.compile(
    r"""\.(?P<space>shared|local|param|global|const) \s+ (?:\.align\ \d+\s+)? \.[a-z](?P<width>\d+) \s+
        (?:\.ptr[\w. ]*?\ \d+\ )? (?P<name>[\w$]+) (?:\[(?P<length>\d*)\])? \s* (?:=\s*(?P<values>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_SWITCHES_THREADS = re.compile(r"\b(maybe_yield|barrier|exchange)\(")


def translate(module, kernel):
    """A C file with the function `kernel`, and three constants that describe it.

    Each kernel gets its own copy of the module's variables, so two kernels cannot share one.
    """
    lines = ['#include "scheduler.h"', "static Shared dynamic_shared;"]
    for item in _TOP_LEVEL.finditer(_IGNORED.sub("", module)):
        if item["variable"]:
            lines.append(_declare(item["variable"]))
        elif item["kind"] == "func" and "extern" not in item["linkage"]:
            buffers = ", ".join(f"char* {identifier(variable['name'])}" for variable in _parameters(item))
            lines.append(f"static void {identifier(item['name'])}({buffers})")
            lines += [";"] if item["body"] is None else ["{", *_body(item["body"]), "}"]
        elif item["name"] == kernel:
            parameters = _parameters(item)
            lines.append(f"const int first_parameter_bytes = {_size(parameters[0]) if parameters else 0};")
            lines.append(f"const int n_parameters = {len(parameters)};")
            lines.append("void kernel(char** arguments) {")
            lines += [f"char* {identifier(one['name'])} = arguments[{at}];" for at, one in enumerate(parameters)]
            lines += [*_body(item["body"]), "}"]
    source = "\n".join(lines)
    return f"{source}\nconst int needs_fibers = {int(bool(_SWITCHES_THREADS.search(source)))};\n"


def _parameters(function):
    return list(_VARIABLE.finditer(f"{function['result']} {function['parameters']}"))


def _size(variable):
    return int(variable["width"]) // 8 * int(variable["length"] or 1)


def _body(text):
    yield "pred carry;"
    for token in _IN_A_BODY.finditer(text):
        statement = token["statement"]
        if not statement:
            yield token["brace"] or f"{identifier(token['label'])}:;"
        elif statement.startswith(".reg"):
            yield _declare_registers(statement)
        elif statement.startswith("."):
            yield _declare(statement)
        else:
            guard, mnemonic, operands = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", statement, re.DOTALL).groups()
            try:
                code = " ".join(to_c(mnemonic, operands).split())
            except KeyError as error:
                raise NotImplementedError(f"tests/emulator/instructions.py has no rule for `{statement}`.") from error
            yield f"if ({bits(guard)}) {code}" if guard else code


def _declare_registers(statement):
    """`.reg .b32 %r<3>` means %r0, %r1 and %r2."""
    type, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.DOTALL).groups()
    registers = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
        registers += [f"{name}{number}" for number in range(int(count))] if count else [name]
    return f"{'pred' if type == 'pred' else 'u' + type[1:]} {', '.join(map(identifier, registers))};"


def _declare(statement):
    variable = _VARIABLE.search(statement)
    name = identifier(variable["name"])
    if variable["space"] == "shared" and variable["length"] == "":
        return f"#define {name} shared_address(&dynamic_shared, dynamic_smem_size)"
    if variable["space"] == "shared":
        return f"static Shared {name}_memory;\n#define {name} shared_address(&{name}_memory, {_size(variable)})"
    storage = "static " if variable["space"] in ("global", "const") else ""
    values = [bits(value) for value in elements(variable["values"] or "") if value != "generic"]
    initializer = f" = {{{', '.join(values)}}}" if values else ""
    return f"{storage}u{variable['width']} {name}[{variable['length'] or 1}] __attribute__((aligned(16))){initializer};"
