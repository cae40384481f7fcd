"""Each PTX instruction as a C statement. NVIDIA's "Parallel Thread Execution ISA" defines what they mean.

Only what NVRTC emits for our kernels and CuPy's is here. To add an instruction, put it in one of the tables of
expressions, or write a function under `@translates`.
"""

import re

_TYPE = re.compile(r"[usbf](8|16|32|64)|pred")
_SPECIAL = re.compile(r"%(n?tid\.[xyz]|n?ctaid\.[xyz]|laneid|warpid|dynamic_smem_size)")
_NAMED_VALUES = {
    "WARP_SZ": "32",
    "%lanemask_eq": "(1u << laneid)",
    "%lanemask_lt": "((1u << laneid) - 1)",
    "%lanemask_le": "((2u << laneid) - 1)",
    "%lanemask_gt": "(-2u << laneid)",
    "%lanemask_ge": "(-1u << laneid)",
}


def identifier(name):
    return name.replace("%", "R_").replace("$", "S_")


def bits(operand):
    """A register, a literal or the address of a variable, as an unsigned C expression."""
    if operand in _NAMED_VALUES:
        return _NAMED_VALUES[operand]
    if _SPECIAL.fullmatch(operand):
        return operand[1:]
    if operand.startswith("!"):
        return f"!{bits(operand[1:])}"
    if re.fullmatch(r"0[fFdD][0-9A-Fa-f]{8,}", operand):
        return f"0x{operand[2:]}ULL"
    if re.match(r"-?\d", operand):
        return f"({operand.rstrip('U')}ULL)"
    return f"(u64){identifier(operand)}"


def read(operand, type):
    return f"AS_FLOAT({type[1:]}, {bits(operand)})" if type[0] == "f" else f"(({type}){bits(operand)})"


def write(register, type, value):
    if register == "_":
        return f"(void)({value});"
    return f"{identifier(register)} = " + (
        f"AS_BITS({type[1:]}, {value});" if type[0] == "f" else f"({type})({value});"
    )


def elements(operand):
    """The registers of a vector such as `{%r1, %r2}`, or the names in a call's `(a, b)`."""
    return re.findall(r"[^\s,{}()]+", operand)


class Instruction:
    """Such as `mad.lo.s32 d, a, b, c`. Operand 0 is the destination, and the last type is that of the sources."""

    def __init__(self, mnemonic, operands):
        self.opcode, *self.modifiers = mnemonic.split(".")
        self.operands = re.findall(r"\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^\s,]+", operands)
        self.types = [part.replace("b", "u") for part in self.modifiers if _TYPE.fullmatch(part)]
        self.type = self.types[-1] if self.types else "pred"
        self.width = 1 if self.type == "pred" else int(self.type[1:])
        self.is_float = self.type[0] == "f"

    def __contains__(self, modifier):
        return modifier in self.modifiers

    def pick(self, table):
        """The entry for whichever of the table's keys is among the modifiers, or None."""
        return next((table[modifier] for modifier in self.modifiers if modifier in table), None)

    def source(self, position, type=None):
        return read(self.operands[position], type or self.type)

    def assign(self, value, type=None):
        return write(self.operands[0], type or self.type, value)

    def fill(self, template):
        """`{a}` to `{d}` are the sources, `{T}` their type, `{n}` its bits and `{Wide}` the type of twice as many."""
        sources = {name: self.source(at) for at, name in enumerate("abcd"[: len(self.operands) - 1], start=1)}
        suffix = "" if self.type == "f64" else "f"
        return template.format(**sources, T=self.type, n=self.width, Wide=f"{self.type[0]}{2 * self.width}", f=suffix)

    def access(self, position, type, length=1):
        """Declares the pointer `at` for a memory operand such as `[%rd1+8]`."""
        base, _, offset = self.operands[position].strip("[]").partition("+")
        size = self.width // 8 * length
        pointer = (
            f"volatile {type}* at = ALIGNED({bits(base.strip())} + {offset or 0}, {1 if 'param' in self else size});"
        )
        is_global = not {"param", "shared", "local", "const"} & set(self.modifiers)
        return pointer + f"traffic += {size};" * is_global


_TRANSLATORS = {}


def translates(*opcodes):
    def register(function):
        _TRANSLATORS.update(dict.fromkeys(opcodes, function))
        return function

    return register


def to_c(mnemonic, operands):
    op = Instruction(mnemonic, operands)
    if op.opcode in _STATEMENTS:
        return _STATEMENTS[op.opcode]
    if op.opcode in _TRANSLATORS and not (op.is_float and op.opcode in _FLOAT):
        return "{" + _TRANSLATORS[op.opcode](op) + "}"
    if op.is_float:
        return _float_arithmetic(op)
    return op.assign(op.fill(_INTEGER[op.opcode]))


# Arithmetic

_INTEGER = {
    "abs": "{a} < 0 ? -{a} : {a}",
    "and": "{a} & {b}",
    "bfe": "(u8){c} ? ({T})((u{n})({a} >> (u8){b}) << ({n} - (u8){c})) >> ({n} - (u8){c}) : 0",
    "bfi": "{b} ^ ({b} ^ {a} << (u8){c}) & (((u128)1 << (u8){d}) - 1) << (u8){c}",
    "brev": "({{ u64 r = 0; for (int i = 0; i < {n}; i++) r = r << 1 | {a} >> i & 1; r; }})",
    "clz": "{a} ? __builtin_clzll({a}) - 64 + {n} : {n}",
    "cvta": "{a}",
    "div": "{b} == 0 ? -1 : {b} == -1 && ({T})-1 < 0 ? -{a} : {a} / {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "min": "{a} < {b} ? {a} : {b}",
    "neg": "-{a}",
    "not": "{a} ^ ({T})-1",
    "or": "{a} | {b}",
    "popc": "__builtin_popcountll({a})",
    "rem": "{b} == 0 ? -1 : {b} == -1 && ({T})-1 < 0 ? 0 : {a} % {b}",
    "shl": "(u32){b} < {n} ? (u64){a} << (u32){b} : 0",
    "shr": "(u32){b} < {n} ? {a} >> (u32){b} : {a} < 0 ? -1 : 0",
    "xor": "{a} ^ {b}",
}
_FLOAT = {
    "abs": "__builtin_fabs{f}({a})",
    "add": "{a} + {b}",
    "copysign": "__builtin_copysign{f}({b}, {a})",
    "cos": "__builtin_cos{f}({a})",
    "div": "{a} / {b}",
    "ex2": "__builtin_exp2{f}({a})",
    "fma": "__builtin_fma{f}({a}, {b}, {c})",
    "lg2": "__builtin_log2{f}({a})",
    "mad": "__builtin_fma{f}({a}, {b}, {c})",
    "max": "__builtin_fmax{f}({a}, {b})",
    "min": "__builtin_fmin{f}({a}, {b})",
    "mul": "{a} * {b}",
    "neg": "-{a}",
    "rcp": "1 / {a}",
    "rsqrt": "1 / __builtin_sqrt{f}({a})",
    "sin": "__builtin_sin{f}({a})",
    "sqrt": "__builtin_sqrt{f}({a})",
    "sub": "{a} - {b}",
    "tanh": "__builtin_tanh{f}({a})",
}
_ROUNDED_TOWARD = {"rz": "0", "rm": "-__builtin_inf()", "rp": "__builtin_inf()"}


def _float_arithmetic(op):
    if op.pick(_ROUNDED_TOWARD) is None:
        return op.assign(op.fill(_FLOAT[op.opcode]))
    # CUDA's `exp` and `log` round some steps in a chosen direction.
    exact = op.fill("(long double)" + _FLOAT[op.opcode] if op.opcode != "fma" else "(long double){a} * {b} + {c}")
    return f"{{ long double exact = {exact}; {_assign_rounded(op, op.type)} }}"


def _assign_rounded(op, type):
    """Rounds `exact` to the nearest float, then steps back if that went the wrong way."""
    toward, suffix = op.pick(_ROUNDED_TOWARD), "f" * (type != "f64")
    went_wrong = f"nearest != exact && (nearest < exact) == (exact < {toward})"
    return f"{type} nearest = exact;" + op.assign(
        f"{went_wrong} ? __builtin_nextafter{suffix}(nearest, {toward}) : nearest", type
    )


@translates("add", "sub", "mul", "mad", "addc", "subc", "madc")
def _sum_or_product(op):
    """An opcode that ends in `c` takes in the carry flag, and `.cc` sets it."""
    name, width = op.opcode[:3], op.width * (1 + ("wide" in op))
    unsigned, sign = f"u{width}", "-" if name == "sub" else "+"
    if name in ("add", "sub"):
        terms = [op.source(1, unsigned), op.source(2, unsigned)]
    else:
        product = op.fill("({Wide}){a} * {b}" + " >> {n}" * ("hi" in op))
        terms = [f"({unsigned})({product})", *([op.source(3, unsigned)] if name == "mad" else [])]
    total = sign.join(terms + ["carry"] * op.opcode.endswith("c"))
    if "cc" in op:
        return f"u128 total = (u128){total}; carry = total >> {width} & 1;" + op.assign("total", unsigned)
    return op.assign(total, unsigned)


@translates("shf")
def _funnel_shift(op):
    count = "({c} & 31)" if "wrap" in op else "({c} < 32 ? {c} : 32)"
    return op.assign(op.fill("((u64){b} << 32 | {a})" + (f" << {count} >> 32" if "l" in op else f" >> {count}")))


@translates("bfind")
def _highest_bit(op):
    position = "__builtin_clzll({a}) - 64 + {n}" if "shiftamt" in op else "63 - __builtin_clzll({a})"
    return op.assign(op.fill("{a} ? " + position + " : -1"), "u32")


@translates("prmt")
def _permute_bytes(op):
    """Each nibble of the third source picks a byte of the first two. Its top bit spreads that byte's sign."""
    return op.fill(
        """u32 picked = 0;
        for (int i = 0; i < 4; i++) {{
            u32 nibble = {c} >> 4 * i;
            s8 byte = ((u64){b} << 32 | {a}) >> 8 * (nibble & 7);
            picked |= (u8)(nibble & 8 ? byte >> 7 : byte) << 8 * i;
        }}"""
    ) + op.assign("picked")


# Comparing, choosing and converting

_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_ORDERS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_COMPARISONS = {
    **{name: f"{{a}} {sign} {{b}}" for name, sign in (_ORDERS | _UNSIGNED_ORDERS).items()},
    **{f"{name}u": f"{{a}} != {{a}} || {{b}} != {{b}} || {{a}} {sign} {{b}}" for name, sign in _ORDERS.items()},
    "ne": "{a} < {b} || {a} > {b}",  # False for NaN, unlike C's `!=`.
    "nan": "{a} != {a} || {b} != {b}",
    "num": "{a} == {a} && {b} == {b}",
    "finite": "__builtin_isfinite({a})",
    "infinite": "__builtin_isinf({a})",
    "notanumber": "{a} != {a}",
    "number": "{a} == {a}",
}


@translates("setp", "testp", "set")
def _compare(op):
    result = op.fill(f"({op.pick(_COMPARISONS)})")
    if join := op.pick({"and": "&", "or": "|", "xor": "^"}):
        result = f"({result} {join} {op.source(3, 'pred')})"
    if op.opcode == "set":
        return op.assign(result if op.types[0][0] == "f" else f"-{result}", op.types[0])
    return op.assign(result, "pred")


@translates("selp")
def _select(op):
    return op.assign(f"{op.source(3, 'pred')} ? {op.source(1)} : {op.source(2)}")


@translates("mov")
def _move(op):
    """Also splits a register into a vector of narrower ones, or joins such a vector."""
    targets, sources = map(elements, op.operands)
    if len(targets) == len(sources) == 1:
        return op.assign(op.source(1))
    width = op.width // max(len(targets), len(sources))
    if len(sources) > 1:
        return op.assign(
            " | ".join(f"(u64){read(part, f'u{width}')} << {width * at}" for at, part in enumerate(sources))
        )
    parts = (write(part, f"u{width}", f"whole >> {width * at}") for at, part in enumerate(targets))
    return f"u64 whole = {op.source(1)};" + "".join(parts)


@translates("cvt")
def _convert(op):
    type, value = op.types[0], op.source(1)
    if rounding := op.pick({"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}):
        value = f"__builtin_{rounding}({value})"
    if type[0] == "f" and "sat" in op:
        value = f"__builtin_fmin(__builtin_fmax({value}, 0), 1)"
    if type[0] == "f" and op.pick(_ROUNDED_TOWARD):
        return f"long double exact = {value};" + _assign_rounded(op, type)
    if type[0] == "f" or not op.is_float:
        return op.assign(value, type)
    # A float saturates on its way to an integer. NaN gives zero, or only the top bit where either type has 64 bits.
    width = int(type[1:])
    least, most = (-(2 ** (width - 1)), 2 ** (width - 1) - 1) if type[0] == "s" else (0, 2**width - 1)
    for_nan = 2 ** (width - 1) if 64 in (width, op.width) else 0
    clamped = f"x != x ? {for_nan}ULL : x <= {least}.0 ? {least}ULL : x >= {most}.0 ? {most}ULL : (u64)({type})x"
    return f"f64 x = {value};" + op.assign(clamped, type)


# Memory. Cache hints change no result, so they are ignored.


@translates("ld", "ldu")
def _load(op):
    registers, type = elements(op.operands[0]), op.type.replace("f", "u")
    loads = "".join(write(register, type, f"at[{position}]") for position, register in enumerate(registers))
    may_spin = op.pick(dict.fromkeys(["volatile", "relaxed", "acquire"], "maybe_yield();"))
    return op.access(1, type, len(registers)) + loads + (may_spin or "")


@translates("st")
def _store(op):
    values, type = elements(op.operands[1]), op.type.replace("f", "u")
    stores = "".join(f"at[{position}] = {bits(value)};" for position, value in enumerate(values))
    return op.access(0, type, len(values)) + stores


_UPDATES = {
    "add": "old + {b}",
    "and": "old & {b}",
    "cas": "old == {b} ? {c} : old",
    "dec": "old == 0 || old > {b} ? {b} : old - 1",
    "exch": "{b}",
    "inc": "old >= {b} ? 0 : old + 1",
    "max": "old > {b} ? old : {b}",
    "min": "old < {b} ? old : {b}",
    "or": "old | {b}",
    "xor": "old ^ {b}",
}


@translates("atom", "red")
def _atomic(op):
    """Other threads may get in first, between whatever this one read earlier and its update."""
    if op.opcode == "red":
        op.operands.insert(0, "_")
    update = op.fill(f"{{T}} old = *at; *at = {op.pick(_UPDATES)};")
    return "maybe_yield();" + op.access(1, op.type) + update + op.assign("old")


# Warps and blocks

_SHUFFLED_LANE = {
    "up": "lane - offset",
    "down": "lane + offset",
    "bfly": "lane ^ offset",
    "idx": "lane & segment | offset & ~segment",
}


@translates("shfl")
def _shuffle(op):
    """A lane whose source lies outside its segment keeps its own value. One whose source took no part gets garbage."""
    register, _, flag = op.operands[0].partition("|")
    return op.fill(
        f"""const Exchange* from = exchange({{d}}, {{a}});
        int lane = laneid, offset = {{b}} & 31, segment = {{c}} >> 8 & 31;
        int bound = lane & segment | {{c}} & 31 & ~segment;
        int other = {op.pick(_SHUFFLED_LANE)};
        pred is_inside = other {">=" if "up" in op else "<="} bound;
        if (!is_inside) other = lane;"""
    ) + (
        write(register, "u32", "from->lanes >> other & 1 ? from->values[other] : 0xDEADBEEF")
        + write(flag or "_", "pred", "is_inside")
    )


@translates("vote")
def _vote(op):
    results = {
        "ballot": "lanes_with(from, 1)",
        "any": "lanes_with(from, 1)",
        "all": "!lanes_with(from, 0)",
        "uni": "!lanes_with(from, 0) || !lanes_with(from, 1)",
    }
    return f"const Exchange* from = exchange({op.source(2, 'u32')}, {op.source(1, 'pred')});" + op.assign(
        op.pick(results)
    )


@translates("match")
def _match(op):
    if "any" not in op:
        raise KeyError("match.all")
    return op.assign(op.fill("lanes_with(exchange({b}, {a}), {a})"), "u32")


@translates("activemask")
def _active_mask(op):
    """Lanes at different places in the code pass different lines, and so do not count each other."""
    return op.assign("lanes_with(exchange(CONVERGED, __LINE__), __LINE__)")


@translates("bar", "barrier")
def _barrier(op):
    if "warp" in op:
        return f"exchange({op.source(0, 'u32')}, 0);"
    if "red" not in op:
        return "barrier(0);"
    vote = op.source(-1, "pred")
    return op.assign(f"!barrier(!{vote})" if "and" in op else f"barrier({vote})")


# Control

_STATEMENTS = {
    "ret": "return;",
    "exit": "return;",
    "trap": "fail(TRAP);",
    **dict.fromkeys(["membar", "fence", "nanosleep"], "maybe_yield();"),
    **dict.fromkeys(["prefetch", "prefetchu", "createpolicy"], ";"),
}


@translates("bra")
def _branch(op):
    return f"goto {identifier(op.operands[0])};"


@translates("call")
def _call(op):
    """`call (result), function, (arguments)`. Each of those is a buffer, which the function gets the address of."""
    (function,) = (operand for operand in op.operands if operand[0] != "(")
    if function == "__assertfail":
        return "fail(TRAP);"
    buffers = [name for operand in op.operands if operand[0] == "(" for name in elements(operand)]
    return f"{identifier(function)}({', '.join(f'(char*){identifier(name)}' for name in buffers)});"
