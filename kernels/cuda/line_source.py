"""Writes `stages`, the function that lines.cuh calls for each line.

A slot that has one value for the line is the variable s0, s1 ... Any other is held in `tile`.
"""

from collections.abc import Collection, Iterator, Sequence

import attrs

from opsreg.core.dtypes import DType
from opsreg.formula.expr import Extent
from opsreg.formula.reducing import neutral

from ..common.addressing import combination
from ..common.stages import Slot, Stage
from .nvrtc import c_type
from .printer import held_type, literal, statements


@attrs.frozen
class LineSource:
    slots: Sequence[Slot]
    kept: Extent
    stages: Sequence[Stage]
    arrays: Sequence[int]
    """The slots that are in memory, in the order of the kernel's parameters."""
    partial_in: Sequence[int]
    """Slots whose shares come next among the parameters, for this kernel to combine."""
    partial_out: Collection[int]
    """Slots of which this kernel leaves only shares."""
    rounds_to_16_bits: bool

    def text(self) -> str:
        header = (
            "INLINE void stages(const Line& line, const Arrays& arrays, const Scalars& scalars, "
            "long long lines, long long shares) {\nBatch<PACK> tile[BATCHES];"
        )
        return "\n".join([header, *self._body(), "}"])

    def _body(self) -> Iterator[str]:
        known = set(self.partial_in)
        for position, slot in enumerate(self.partial_in, len(self.arrays)):
            share = f"arrays.at{position}[line.origin[{position}] + share * lines]"
            yield self._started(slot)
            yield "for (long long share = line.rank; share < shares; share += line.team)"
            yield f"s{slot} = combine{slot}(s{slot}, {share});"
            yield from self._finished(slot)
        for stage in self.stages:
            for slot in stage.reads:
                if self._is_per_line(slot) and slot not in known:
                    yield f"const auto s{slot} = {self._in_memory(slot)};"
            yield from (
                self._per_line(stage) if stage.extent == self.kept else self._sweep(stage, known)
            )
            known.update(stage.reads, stage.writes)

    def _is_per_line(self, slot: int) -> bool:
        return self.slots[slot].extent <= self.kept

    def _in_memory(self, slot: int, offset: str = "0") -> str:
        position = self.arrays.index(slot)
        return f"arrays.at{position}[line.origin[{position}] + {offset}]"

    def _value(self, slot: int) -> str:
        if self._is_per_line(slot):
            return f"s{slot}"
        return f"tile[b].of{self.arrays.index(slot)}.items[n]"

    def _assigned(self, slot: int) -> str:
        return f"{self._value(slot)} = ({c_type(self.slots[slot].dtype)})({{}});"

    def _per_line(self, stage: Stage) -> Iterator[str]:
        yield from (f"{c_type(self.slots[slot].dtype)} s{slot};" for slot in stage.writes)
        yield self._computed(stage, list(map(self._assigned, stage.writes)))
        for slot in stage.writes:
            yield from self._stored(slot)

    def _sweep(self, stage: Stage, in_registers: Collection[int]) -> Iterator[str]:
        terms = {
            slot: expr.dtype
            for slot, expr in zip(stage.writes, stage.expressions, strict=True)
            if self.slots[slot].reduction
        }
        yield from map(self._started, terms)
        yield "EACH_TILE {\nEACH_BATCH {\nline.locate(tile[b], index);"
        for slot in stage.reads:
            if not self._is_per_line(slot):
                guard = "if (!line.is_one_tile()) " * (slot in in_registers)
                yield f"{guard}tile[b].load{self.arrays.index(slot)}(arrays);"
        yield "}"
        # A thread's few terms of one tile are combined in their own dtype.
        for slot, dtype in terms.items():
            yield f"{held_type(dtype)} few{slot} = {self._neutral(slot, dtype)};"
            yield f"const auto gather{slot} = {self._combiner(slot, dtype)};"
        targets = [
            f"few{slot} = gather{slot}(few{slot}, {{}});" if slot in terms else self._assigned(slot)
            for slot in stage.writes
        ]
        yield "EACH_BATCH {\nUNROLLED for (int n = 0; n < PACK; ++n)"
        yield self._computed(stage, targets)
        for slot in (slot for slot in stage.writes if slot not in terms):
            yield f"tile[b].store{self.arrays.index(slot)}(arrays);"
        yield "}"
        yield from (f"s{slot} = combine{slot}(s{slot}, few{slot});" for slot in terms)
        yield "}"
        for slot in terms:
            yield from self._finished(slot)

    def _computed(self, stage: Stage, targets: Sequence[str]) -> str:
        inputs = list(map(self._value, stage.reads))
        return statements(stage.expressions, inputs, targets, self.rounds_to_16_bits)

    def _neutral(self, slot: int, dtype: DType) -> str:
        return literal(neutral(str(self.slots[slot].reduction), dtype), dtype)

    def _combiner(self, slot: int, dtype: DType) -> str:
        both, kind = combination(self.slots[slot].reduction, dtype), held_type(dtype)
        return f"[]({kind} a, {kind} b) {statements([both], ['a', 'b'], ['return {};'])}"

    def _started(self, slot: int) -> str:
        dtype = self.slots[slot].dtype
        combiner = f"const auto combine{slot} = {self._combiner(slot, dtype)};"
        return f"{combiner}\n{held_type(dtype)} s{slot} = {self._neutral(slot, dtype)};"

    def _finished(self, slot: int) -> Iterator[str]:
        start = self._neutral(slot, self.slots[slot].dtype)
        yield f"s{slot} = line.reduce(s{slot}, {start}, combine{slot});"
        yield from self._stored(slot)

    def _stored(self, slot: int) -> Iterator[str]:
        if slot in self.partial_out:
            share = self._in_memory(slot, "blockIdx.y * lines")
            yield f"if (line.leads_share()) {share} = s{slot};"
        elif slot in self.arrays:
            yield f"if (line.leads()) {self._in_memory(slot)} = s{slot};"
