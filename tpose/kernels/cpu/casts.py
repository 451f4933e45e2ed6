"""The loops that normalise and cast numbers, generated as LLVM IR; `casting.py` calls them.

Like a mover, a loop compiles in milliseconds and needs no numba. It has no scalar tail: the last
vector of a run, and the last run, overlap those before them.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from tpose.core.ml_floats import name_of
from tpose.core.numbers import is_float
from tpose.kernels.cpu import cast_fields as c
from tpose.kernels.cpu.cast_fields import LANES, Loop
from tpose.kernels.cpu.emit import BYTES, I64, at, load, loop, word
from tpose.kernels.cpu.numbers import Numbers, Vector

# The call's words, the source and the target. It returns 0 if every item was ordinary.
_TYPE = ir.FunctionType(I64, [BYTES] * 3)


def assembly(wanted: Loop) -> str:
    """A module that exports the loop as `cast`."""
    function = ir.Function(ir.Module(), _TYPE, "cast")
    function.attributes.add("nounwind")
    b = ir.IRBuilder(function.append_basic_block())
    words, source, target = function.args
    count, run, period, tables, table_bytes = (
        word(b, words, field) for field in range(c.FIRST_MISSING)
    )
    cast = _Cast(Numbers(b, LANES), wanted, words)
    found = b.alloca(cast.n.nowhere.type)
    b.store(cast.n.nowhere, found)

    def at_most(value: Any, limit: Any) -> Any:
        return b.select(b.icmp_signed("<", value, limit), value, limit)

    def operands(entry: Any) -> list[Any]:
        if wanted.arithmetic is None:
            return []
        first = at(b, b.inttoptr(tables, BYTES), b.mul(entry, I64(wanted.arithmetic.itemsize)))
        kind = cast.n.type_of(wanted.arithmetic)
        return [load(b, at(b, first, b.mul(table_bytes, I64(n))), kind) for n in range(2)]

    with loop(b, b.udiv(b.add(count, b.sub(run, I64(1))), run)) as number:
        start = at_most(b.mul(number, run), b.sub(count, run))
        of_run = operands(b.mul(b.urem(number, period), I64(LANES))) if wanted.per_run else []
        with loop(b, run, LANES) as index:
            within = at_most(index, b.sub(run, I64(LANES)))
            item = b.add(start, within)
            odd = cast.vector(
                at(b, source, b.mul(item, I64(wanted.step * wanted.source.itemsize))),
                at(b, target, b.mul(item, I64(wanted.result.itemsize))),
                of_run if wanted.per_run else operands(within),
            )
            b.store(b.or_(b.load(found), odd), found)
    b.ret(b.zext(b.bitcast(b.load(found), ir.IntType(LANES)), I64))
    return str(b.module)


class _Cast:
    def __init__(self, numbers: Numbers, wanted: Loop, words: Any) -> None:
        self.n, self.b, self.loop = numbers, numbers.b, wanted

        def item(field: int, size: int) -> Any:
            return numbers.spread(self.b.trunc(word(self.b, words, field), ir.IntType(8 * size)))

        self.missing = [
            (
                numbers.decoded(item(field, wanted.source.itemsize), wanted.source).value,
                item(field + 1, wanted.result.itemsize),
            )
            for field in range(c.FIRST_MISSING, c.FIRST_MISSING + 2 * wanted.missing, 2)
        ]

    def vector(self, source: Any, target: Any, operands: list[Any]) -> Any:
        """Emit the work on one vector, and return the lanes that are not ordinary."""
        n, b, wanted = self.n, self.b, self.loop
        stored = n.load_bits(source, wanted.source, wanted.step)
        given = numbers = n.decoded(stored, wanted.source)
        if wanted.source == "u1" and wanted.step > 1:  # a channel of an image
            numbers = n.load_bytes(source, wanted.step)
        if wanted.arithmetic is not None:
            value = n.as_float(numbers, wanted.arithmetic).value
            if wanted.subtracts:
                value = b.fsub(value, operands[0])
            if wanted.divides:
                value = b.fdiv(value, operands[1])
            numbers = Vector(value, wanted.arithmetic)
        infinite = b.not_(n.nowhere) if wanted.fits else n.is_infinite(given)
        bits, beyond = n.rounded(numbers, wanted.result, infinite)
        odd, is_nan = n.nowhere if wanted.clips else beyond, n.is_nan(given)
        for _, new in self.missing:  # a value that would read as missing
            odd = b.or_(odd, b.and_(self._are_equal(bits, new), b.not_(is_nan)))
        if not is_float(wanted.result) and self.missing:
            bits, odd = b.select(is_nan, self.missing[0][1], bits), b.and_(odd, b.not_(is_nan))
        elif not is_float(wanted.result) or self._drops_payloads:
            odd = b.or_(odd, is_nan)
        for old, new in self.missing:
            compare = b.fcmp_ordered if is_float(given.dtype) else b.icmp_unsigned
            is_missing = compare("==", given.value, old)
            bits, odd = b.select(is_missing, new, bits), b.and_(odd, b.not_(is_missing))
        n.store_bits(target, bits, wanted.result)
        return b.or_(odd, n.is_signalling(stored, wanted.source))

    @property
    def _drops_payloads(self) -> bool:
        """Whether ml_dtypes gives a NaN other bits than it would get by way of float32."""
        return (name_of(self.loop.source), name_of(self.loop.result)) == ("bfloat16", "float16")

    def _are_equal(self, first: Any, second: Any) -> Any:
        """For items of the result, as bits. A float's two zeros are equal."""
        b = self.b
        same = b.icmp_unsigned("==", first, second)
        if not is_float(self.loop.result):
            return same
        sizes = b.shl(b.or_(first, second), self.n.all(first.type, 1))
        return b.or_(same, b.icmp_unsigned("==", sizes, self.n.all(first.type, 0)))
