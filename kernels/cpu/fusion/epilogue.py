"""A formula that a product or a convolution applies to its sums while they are still in cache."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.core.kernel import Call
from opsreg.formula.expr import Expr, input_at, rewrite

from ...common.elementwise import Elementwise
from ...common.layout import Strided
from ..jit.arithmetic import computed
from ..jit.code import F64, Value
from ..jit.vectors import Block, Memory
from .rows import Access, Row, Step


class PostOp(NamedTuple):
    """A formula of the sums and of further operands, as far as compiling it depends on it."""

    expression: Expr
    steps: tuple[Step, ...]
    scalar_count: int
    dtypes: tuple[DType, ...]
    """Of the sums, the operands and the result."""
    by_row: tuple[bool, ...]
    """Whether each operand changes from row to row."""

    def scalars(self, words: Value) -> list[Value]:
        return [words.word(i, F64) for i in range(self.scalar_count)]

    def emit(self, scalars: Sequence[Value], pointers: Sequence[Value], count: Value) -> None:
        """Evaluate it along a run. The pointers are to the sums, the operands and the result."""
        steps = Step.ADJACENT, *self.steps, Step.ADJACENT
        accesses, memories = map(Access, self.dtypes, steps), map(Memory, pointers, self.dtypes)
        Row([self.expression], scalars, list(accesses), list(memories), count, FLOAT32).emit()


class Epilogue(NamedTuple):
    """A post-op with its numbers, and its operands seen with the axes of the kernel's result."""

    post_op: PostOp
    scalars: tuple[float, ...]
    operands: list[Strided]

    @classmethod
    def of(
        cls, formula: Call | None, sizes: Sequence[int], sums: DType = FLOAT32
    ) -> "Epilogue | None":
        """For a result whose neighbouring axes are merged into axes of these sizes.

        None unless each operand follows each of those wholly or not at all. After float32 sums,
        everything must be float32.
        """
        if formula is None:
            return cls.over(input_at(0, sums), dtypes=(sums, sums))
        task = Elementwise.of(formula)
        operands = [_merged(each.aligned, task.shape, sizes) for each in task.inputs[1:]]
        shapes = [shape for shape in operands if shape is not None]
        dtypes = tuple(each.dtype for each in (*task.inputs, *task.outputs))
        if len(shapes) < len(operands) or (sums == FLOAT32 and set(dtypes) != {FLOAT32}):
            return None
        return cls.over(_for_any_size(task.expressions[0]), shapes, task.scalars, dtypes)

    @classmethod
    def over(
        cls,
        expression: Expr,
        shapes: Sequence[Sequence[int]] = (),
        scalars: tuple[float, ...] = (),
        dtypes: tuple[DType, ...] = (),
    ) -> "Epilogue":
        """For dense operands of these shapes. `dtypes` are as in `PostOp`, or else float32."""
        dtypes = dtypes or (FLOAT32,) * (len(shapes) + 2)
        views = [Strided.dense(s, d.itemsize) for s, d in zip(shapes, dtypes[1:-1], strict=True)]
        steps = tuple(Step.ADJACENT if shape[-1] > 1 else Step.BROADCAST for shape in shapes)
        by_row = tuple(shape[-2] > 1 for shape in shapes)
        return cls(PostOp(expression, steps, len(scalars), dtypes, by_row), scalars, views)

    def words(self) -> list[float]:
        """What `EpilogueWriter` reads, for operands of shape (..., rows, columns)."""
        return [*self.scalars, *(x.strides[-2] for x in self.operands)]


NO_EPILOGUE = Epilogue.over(input_at(0, FLOAT32))


class EpilogueWriter:
    """A kernel's side of an epilogue."""

    def __init__(
        self, post_op: PostOp, words: Value, arrays: Sequence[Value], row_stride: Value
    ) -> None:
        """`arrays` are the result, whose rows are `row_stride` bytes apart, and the operands."""
        self._post_op, self._scalars = post_op, post_op.scalars(words)
        self._arrays = list(map(Memory, [*arrays[1:], arrays[0]], post_op.dtypes[1:]))
        strides = [words.word(post_op.scalar_count + i) for i in range(len(post_op.steps))]
        self._strides = [*strides, row_stride]

    def prefetch(self, block: Block, row: Value) -> None:
        kinds = enumerate(zip(self._post_op.steps, self._post_op.by_row, strict=True))
        for array in [-1, *(i for i, kind in kinds if kind == (Step.ADJACENT, True))]:
            block.prefetch(self._row(array, row))

    def write(self, block: Block, top: Value, rows: Value, sums: Callable[[Value], Value]) -> None:
        """Fill a block of columns in some rows of the result. `sums` counts rows from `top`."""
        code, by_row = block.code, self._post_op.by_row
        fixed = {i: self._operand(i, block, top * 0) for i, moves in enumerate(by_row) if not moves}
        for row in code.range(0, rows):
            operands = (
                self._operand(i, block, top + row) if moves else fixed[i]
                for i, moves in enumerate(by_row)
            )
            (y,) = computed([self._post_op.expression], [sums(row), *operands], self._scalars)
            block.store(self._row(-1, top + row), y)

    def _row(self, array: int, row: Value) -> Memory:
        start = self._arrays[array]
        return Memory(start.pointer.offset(row * self._strides[array]), start.dtype)

    def _operand(self, array: int, block: Block, row: Value) -> Value:
        memory = self._row(array, row)
        return block.load(memory) if self._post_op.steps[array] is Step.ADJACENT else memory.first()


@lru_cache(maxsize=1024)
def _for_any_size(root: Expr) -> Expr:
    """Without the extents, which a size of 1 changes."""
    return rewrite([root], lambda x: input_at(x.value, x.dtype) if x.kind == "input" else None)[0]


def _merged(aligned: Sequence[int], shape: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    padded = (1,) * (len(shape) - len(aligned)) + tuple(aligned)
    pairs = (pair for pair in zip(padded, shape, strict=True) if pair[1] > 1)
    merged = []
    for wanted in sizes:
        own = whole = 1
        while whole < wanted:
            part, size = next(pairs)
            own, whole = own * part, whole * size
        if own not in (1, whole):
            return None
        merged.append(own)
    return merged
