"""A matrix in compressed rows times a dense one. Threads share the rows."""

from __future__ import annotations

from insitu.codegen.combiner import MAX_CHAIN
from insitu.codegen.function import Values
from insitu.codegen.values import Value
from insitu.cpu.launch import Routine, Share, Site, launch
from insitu.hlo.shape import S64, U64

VECTORS_PER_STRIP = 8
ENTRY_CYCLES = 6


def _emit(site: Site) -> None:
    """An entry whose column is out of range adds nothing, and a row ends with the entries."""
    inst = site.instruction
    entries, starts, columns, dense = (x.shape for x in inst.operands)
    dtype, rows, width = inst.shape.dtype, inst.shape.dims[0], inst.shape.size // inst.shape.dims[0]
    strip = VECTORS_PER_STRIP * site.f.target.lanes(dtype)

    def kernel(share: Share) -> None:
        f, (values, bounds, places, matrix, result) = share.f, share.arguments

        def bound(row: Value) -> Value:
            start = f.load(bounds.offset(row, starts.dtype), starts.dtype)
            return start.resize(S64).maximum(0).minimum(entries.size)

        def sum_strip(row: Value, first: Value, lanes: int) -> None:
            def add(state: Values) -> Values:
                entry, total = state
                column = f.load(places.offset(entry, columns.dtype), columns.dtype).resize(S64)

                def added() -> Values:
                    start = matrix.offset(first, dtype).offset(column * width, dtype)
                    factor = f.load(values.offset(entry, dtype), dtype, fixed=True)
                    return [total + factor * f.load(start, dtype, lanes)]

                is_outside = column.bitcast(U64) >= dense.dims[0]
                return [entry + 1, *f.switch(is_outside, [lambda: [total], added], rare=True)]

            def add_block(state: Values) -> Values:
                end = (state[0] + MAX_CHAIN).minimum(stop)
                entry, part = f.while_loop([state[0], zeros], lambda at: at[0] < end, add)
                return [entry, state[1] + part]

            stop, zeros = bound(row + 1), f.constant(dtype, 0).spread(lanes)
            _, total = f.while_loop([bound(row), zeros], lambda at: at[0] < stop, add_block)
            f.store(result.offset(row * width + first, dtype), total)

        with f.loop(share.begin, share.end) as row:
            if width >= strip:
                with f.loop(0, width // strip) as each:
                    sum_strip(row.index, each.index * strip, strip)
            if rest := width % strip:
                sum_strip(row.index, f.index(width - rest), rest)
        f.cycles = (entries.size + rows) * (ENTRY_CYCLES + width / f.target.lanes(dtype))

    launch(site.f, [*site.operands, *site.results], rows, kernel)


SPARSE_PRODUCT = Routine(_emit)
