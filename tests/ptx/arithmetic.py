"""What each PTX instruction computes, as a function of vectors with an entry for each thread."""

import operator

import numpy as np
from ml_dtypes import bfloat16

from tests.ptx.memory import THREADS, WARP, Fault

TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "f16x2"), np.dtype(np.float16)),
    **dict.fromkeys(("bf16", "bf16x2"), np.dtype(bfloat16)),
    **dict.fromkeys(("f32", "f32x2"), np.dtype(np.float32)),
    "pred": np.dtype(bool),
}
_U32 = TYPES["u32"]
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_LANES = np.arange(THREADS)


def _wide(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}")


def _signed_zeros(extreme, negative):
    """PTX ranks +0 above -0, where NumPy returns either."""
    return lambda a, b: np.where(a == b, np.where(np.signbit(a) == negative, a, b), extreme(a, b))


def _high(a, b):
    product = a.astype(object) * b.astype(object) if a.itemsize == 8 else _wide(a) * b
    return (product >> 8 * a.itemsize).astype(a.dtype)


def _flush(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), x), x)


def _fma(a, b, c):
    return a.astype(np.float64) * b + c


def _round_down(exact):
    nearest = exact.astype(np.float32)
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _shift(direction):
    # NumPy too saturates a shift by the width or more.
    return lambda a, n: direction(a, np.minimum(n, 64).astype(a.dtype))


def _pair(low, high):
    return _wide(high) << 32 | low


def _permute(low, high, selector):
    result = np.zeros(THREADS, _U32)
    for i in range(4):
        choice = selector >> 4 * i
        byte = (_pair(low, high) >> 8 * (choice & 7) & 0xFF).astype(_U32)
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    return result


def _extract(a, start, length):
    return (a << (8 * a.itemsize - start - length).astype(a.dtype)) >> (
        8 * a.itemsize - length
    ).astype(a.dtype)


def _whole_warp(members, clamp=WARP - 1):
    if not (np.all(members.view(np.int32) == -1) and np.all(clamp == WARP - 1)):
        raise Fault("only whole warps are emulated")


def _shuffle(source):
    def shuffle(a, lane, clamp, members):
        _whole_warp(members, clamp)
        return a[source(lane % WARP)]

    return shuffle


def _reduce(function):
    def reduce(a, members):
        _whole_warp(members)
        return function.reduce(a.reshape(-1, WARP), 1, a.dtype).repeat(WARP)

    return reduce


# An opcode without its type: the function, and its operands as letters. T is the instruction's
# type, W twice as wide, U a uint32 and P a predicate.
_OPERATIONS = {
    "mov": (lambda a: a, "T"),
    "cvta.to.global": (lambda a: a, "T"),
    "selp": (lambda a, b, p: np.where(p, a, b), "TTP"),
    "abs": (np.abs, "T"),
    "neg": (np.negative, "T"),
    "not": (np.invert, "T"),
    "and": (operator.and_, "TT"),
    "or": (operator.or_, "TT"),
    "xor": (operator.xor, "TT"),
    **dict.fromkeys(("add", "add.rn"), (operator.add, "TT")),
    **dict.fromkeys(("sub", "sub.rn"), (operator.sub, "TT")),
    **dict.fromkeys(("mul", "mul.rn", "mul.lo"), (operator.mul, "TT")),
    **dict.fromkeys(("div.full", "div.rn"), (operator.truediv, "TT")),
    "mul.hi": (_high, "TT"),
    "mul.wide": (lambda a, b: _wide(a) * b, "TT"),
    "mad.lo": (lambda a, b, c: a * b + c, "TTT"),
    "mad.wide": (lambda a, b, c: _wide(a) * b + c, "TTW"),
    "fma.rn": (lambda a, b, c: _fma(a, b, c).astype(a.dtype), "TTT"),
    "fma.rm": (lambda a, b, c: _round_down(_fma(a, b, c)), "TTT"),
    "ex2.approx.ftz": (lambda a: _flush(np.exp2(_flush(a))), "T"),
    "ex2.approx": (np.exp2, "T"),
    "rcp.approx": (np.reciprocal, "T"),
    "max": (_signed_zeros(np.fmax, False), "TT"),
    "min": (_signed_zeros(np.fmin, True), "TT"),
    "max.NaN": (_signed_zeros(np.maximum, False), "TT"),
    "min.NaN": (_signed_zeros(np.minimum, True), "TT"),
    "shl": (_shift(operator.lshift), "TU"),
    "shr": (_shift(operator.rshift), "TU"),
    "shf.l.wrap": (lambda a, b, n: (_pair(a, b) << (n & 31) >> 32).astype(_U32), "TTU"),
    "bfe": (_extract, "TUU"),
    "prmt": (_permute, "TTT"),
    "popc": (lambda a: np.bitwise_count(a).astype(_U32), "T"),
    "clz": (lambda a: (8 * a.itemsize - np.frexp(a.astype(np.float64))[1]).astype(_U32), "T"),
    "shfl.sync.bfly": (_shuffle(lambda lane: _LANES ^ lane), "TUUU"),
    "shfl.sync.idx": (_shuffle(lambda lane: _LANES // WARP * WARP + lane), "TUUU"),
    "redux.sync.add": (_reduce(np.add), "TU"),
    "redux.sync.max": (_reduce(np.maximum), "TU"),
    "redux.sync.min": (_reduce(np.minimum), "TU"),
    "setp.eq": (operator.eq, "TT"),
    "setp.ne": (lambda a, b: (a < b) | (a > b), "TT"),
    "setp.lt": (operator.lt, "TT"),
    "setp.le": (operator.le, "TT"),
    "setp.gt": (operator.gt, "TT"),
    "setp.ge": (operator.ge, "TT"),
    # These are true for a NaN.
    "setp.equ": (lambda a, b: ~((a < b) | (a > b)), "TT"),
    "setp.neu": (operator.ne, "TT"),
    "setp.ltu": (lambda a, b: ~(a >= b), "TT"),
    "setp.leu": (lambda a, b: ~(a > b), "TT"),
    "setp.gtu": (lambda a, b: ~(a <= b), "TT"),
    "setp.geu": (lambda a, b: ~(a < b), "TT"),
    "setp.nan": (lambda a, b: (a != a) | (b != b), "TT"),
    "setp.num": (lambda a, b: (a == a) & (b == b), "TT"),
}


def operation(opcode):
    """The function that an opcode stands for, and the names of its operands' types."""
    name, _, kind = opcode.rpartition(".")
    if name.startswith("cvt."):
        return _conversion(opcode, *opcode.split(".")[1:])
    if name.startswith("setp.") and name.count(".") == 2:
        test, _, logic = name.rpartition(".")
        (compare, kinds), (combine, _) = operation(f"{test}.{kind}"), operation(f"{logic}.pred")
        return lambda a, b, p: combine(compare(a, b), p), [*kinds, "pred"]
    if name.endswith(".f32") and kind in ("f16", "bf16"):  # The B200's mixed precision.
        wide, kinds = operation(name)
        narrow = [kind] * (len(kinds) - 1)
        return lambda *xs: wide(*map(np.float32, xs)), [*narrow, "f32"]
    if name not in _OPERATIONS or kind not in TYPES:
        raise Fault(f"unknown instruction {opcode}")
    function, letters = _OPERATIONS[name]
    kinds = {"T": kind, "U": "u32", "P": "pred"}
    if "W" in letters:
        kinds["W"] = f"{kind[0]}{2 * int(kind[1:])}"
    if kind.startswith("f32") and name not in ("mov", "selp") and not name.startswith("setp"):
        function = _with_one_nan(function)
    return function, [kinds[letter] for letter in letters]


def _with_one_nan(function):
    """A GPU's arithmetic gives the same NaN whatever its operands were."""

    def canonical(*operands):
        result = function(*operands)
        return np.where(np.isnan(result), _NAN, result)

    return canonical


def _conversion(opcode, *parts):
    *modifiers, target, source = parts
    dtype = TYPES[target]
    if modifiers == ["sat"] and target == "f32":
        return lambda a: np.fmin(np.fmax(a, 0), 1), [source]
    if modifiers == ["rn"] and target.endswith("x2"):
        return lambda high, low: np.stack([low, high], 1).astype(dtype).ravel(), [source] * 2
    if modifiers == ["rzi"] and target == "s32":  # It saturates, and takes NaN to 0.
        bounds = -(2**31), 2**31 - 1
        return lambda a: np.nan_to_num(np.float64(a).clip(*bounds)).astype(dtype), [source]
    if modifiers in ([], ["rn"]):
        return lambda a: a.astype(dtype), [source]
    raise Fault(f"unknown instruction {opcode}")
