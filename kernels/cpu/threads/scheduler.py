"""The native half of the thread pool: hands out a job's chunks without the GIL.

One job is shared at a time. Its caller takes chunks from the front and the workers from the back,
so each core tends to meet the data that it had last time, and nobody waits for a late worker.

A program is a list of instructions in int64 words, which ends with a 0. Each has its length, its
number of arrays, a base and an offset for each of them, and then a job. A job at address 0 tests
its one array, a flag, and ends the program unless that has the truth of its next word.
"""

import enum

from llvmlite import ir

from opsreg.core.buffers import ALIGNMENT

from ...common.stages import MOST_SLOTS
from ..jit.code import I8, I32, I64, POINTER, VOID, Code, Number, Value, Variable
from ..jit.compiler import KERNEL_PARAMETERS

HEADER_WORDS = 3
"""A job is an int64 array: the kernel's address, the units of work, the units in a chunk, and then
the kernel's parameters."""
FIRST_ARRAY_BASE = 2
"""A program's bases are address 0, its arena, and then the arrays that it is given."""
IDLE_POLLS = 3000
"""How often a worker yields its core and looks for another job before it goes back to sleep.

That is a millisecond or two. Waking it again can take a third of one in a virtual machine."""

# Where CPython keeps a tuple's length and items, and NumPy an array's address.
_TUPLE_LENGTH = _ARRAY_DATA = object.__basicsize__
_TUPLE_ITEMS = tuple.__basicsize__


class Field(enum.IntEnum):
    """The words of the shared state."""

    UNCLAIMED = 0
    BACK = 1
    JOB = 2
    ARRAYS = 3
    THREADS = 4
    THREAD_NUMBER = 5  # in a team's state, the address of omp_get_thread_num
    FINISHED = 8  # these two have cache lines of their own
    TAKEN = 16


STATE_BYTES = 24 * 8


class _State:
    def __init__(self, code: Code, pointer: Value | None = None) -> None:
        self._code = code
        self._pointer = Value(code, code.module.globals["state"]) if pointer is None else pointer

    def _address(self, field: Field) -> ir.Value:
        return self._pointer.offset(field * 8).ir

    def __getitem__(self, field: Field) -> Value:
        address = self._address(field)
        return Value(self._code, self._code.builder.load_atomic(address, "acquire", 8, typ=I64))

    def __setitem__(self, field: Field, number: Number) -> None:
        self.update("xchg", field, number)

    def update(self, operation: str, field: Field, number: Number) -> Value:
        """Change a word atomically, and give what it was."""
        word = number.ir if isinstance(number, Value) else I64(number)
        was = self._code.builder.atomic_rmw(operation, self._address(field), word, "acq_rel")
        return Value(self._code, was)

    def offer(self, job: Value, arrays: Value, chunks: Value, threads: Value) -> None:
        self[Field.JOB], self[Field.ARRAYS] = (x.cast("ptrtoint", I64) for x in (job, arrays))
        self[Field.THREADS], self[Field.BACK], self[Field.FINISHED] = threads, chunks, 0
        self[Field.UNCLAIMED] = chunks  # last, because this is what lets the workers in

    def claim(self) -> Value:
        """Whether a chunk was left. If so it is ours, and the job stays until we finish it."""
        return self.update("sub", Field.UNCLAIMED, 1) > 0

    def job_and_arrays(self) -> list[Value]:
        return [self[field].cast("inttoptr", POINTER) for field in (Field.JOB, Field.ARRAYS)]

    def run_from_front(self, job: Value, arrays: Value) -> Value:
        """Gives how many chunks it took."""
        front = Variable(self._code.constant(0))
        for _ in self._code.repeat_while(self.claim):
            _run_chunk(self._code, job, arrays, front.value)
            front.value += 1
        return front.value


def scheduler() -> ir.Module:
    """The global `state`, and the functions that the pool calls."""
    module = ir.Module()
    state = ir.GlobalVariable(module, ir.ArrayType(I64, STATE_BYTES // 8), "state")
    state.initializer, state.align, state.type = ir.Constant(state.value_type, None), 64, POINTER
    _emit_serve(Code(module, "serve", (I64,)))
    _emit_member(Code(module, "member", (POINTER,)))
    _emit_run_job(Code(module, "run_job", (POINTER, POINTER, I64, POINTER)))
    _emit_launch(Code(module, "launch", (POINTER, I64, POINTER)))
    _emit_run_program(Code(module, "run_program", (POINTER, I64, I64, POINTER)))
    return module


def _run_chunk(code: Code, job: Value, arrays: Value, chunk: Value) -> None:
    kernel = job.word(0, ir.FunctionType(VOID, KERNEL_PARAMETERS).as_pointer()).ir
    start = chunk * job.word(2)
    stop = (start + job.word(2)).at_most(job.word(1))
    code.builder.call(kernel, [arrays.ir, job.offset(HEADER_WORDS * 8).ir, start.ir, stop.ir])


def _length(python_tuple: Value) -> Value:
    return python_tuple.offset(_TUPLE_LENGTH).word(0)


def _data(python_tuple: Value, index: Number) -> Value:
    """The address of an array in a tuple."""
    array = python_tuple.offset(_TUPLE_ITEMS).word(index, POINTER)
    return array.offset(_ARRAY_DATA).word(0, POINTER)


def _emit_launch(code: Code) -> None:
    """Takes (job, *arrays), the number of threads, and the words of a `threads.Team` or null."""
    python_tuple, threads, team = code.arguments
    arrays = code.stack(ir.ArrayType(I64, MOST_SLOTS))
    for index in code.range(1, _length(python_tuple)):
        arrays.offset((index - 1) * 8).store(_data(python_tuple, index))
    code.call("run_job", VOID, _data(python_tuple, 0), arrays, threads, team)
    code.finish()


def _emit_run_program(code: Code) -> None:
    """Takes (advances, program, arena, *arrays), a number of rounds, and the rest as `launch` does.

    After each round the arrays move on by their advances. The arena's first word counts the rounds.
    """
    python_tuple, rounds, threads, team = code.arguments
    advances, program, arena = (_data(python_tuple, index) for index in range(3))
    count, bases = _length(python_tuple) - 3, arena.offset(8)
    given = bases.offset(FIRST_ARRAY_BASE * 8)
    arena.store(code.constant(0))
    bases.store(code.constant(0))
    end = given.offset(count * 8).cast("ptrtoint", I64)
    bases.offset(8).store((end + (ALIGNMENT - 1)) & -ALIGNMENT)
    for index in code.range(0, count):
        given.offset(index * 8).store(_data(python_tuple, index + 3))
    for done in code.range(0, rounds):
        _run_instructions(program, bases, threads, team)
        arena.store(done + 1)
        for index in code.range(0, count):
            given.offset(index * 8).store(given.word(index) + advances.word(index))
    code.finish()


def _run_instructions(program: Value, bases: Value, threads: Value, team: Value) -> None:
    code, place = program.code, Variable(program)
    arrays = code.stack(ir.ArrayType(I64, MOST_SLOTS))
    for _ in code.repeat_while(lambda: place.value.word(0) > 0):
        count, pairs = place.value.word(1), place.value.offset(16)
        for index in code.range(0, count):
            base, offset = pairs.word(index * 2), pairs.word(index * 2 + 1)
            arrays.offset(index * 8).store(bases.word(base) + offset)
        job = pairs.offset(count * 16)
        for is_test in code.branches(job.word(0).equals(0)):
            if not is_test:
                code.call("run_job", VOID, job, arrays, threads, team)
                continue
            is_set = arrays.word(0, POINTER).load(I8).differs(0)
            with code.when(is_set.differs(job.word(1).differs(0))):
                code.finish()
        place.value = place.value.offset(place.value.word(0) * 8)


def _emit_run_job(code: Code) -> None:
    job, arrays, threads, team = code.arguments
    state = _State(code)
    chunks = (job.word(1) + job.word(2) - 1) // job.word(2)
    with code.when((threads > 1) & (chunks > 1)):
        with code.when(team.cast("ptrtoint", I64).differs(0)):
            _share_with_team(code, job, arrays, chunks, threads, team)
            code.finish()
        with code.when(state.update("xchg", Field.TAKEN, 1).equals(0)):
            state.offer(job, arrays, chunks, threads)
            own = state.run_from_front(job, arrays)
            for _ in code.repeat_while(lambda: state[Field.FINISHED] + own < chunks):
                code.call("sched_yield", I32)
            state[Field.TAKEN] = 0
            code.finish()
    for chunk in code.range(0, chunks):
        _run_chunk(code, job, arrays, chunk)
    code.finish()


def _emit_serve(code: Code) -> None:
    (number,) = code.arguments
    state = _State(code)
    idle = Variable(code.constant(0))
    for _ in code.repeat_while(lambda: idle.value < IDLE_POLLS):
        idle.value += 1
        with code.when((state[Field.UNCLAIMED] > 0) & (number < state[Field.THREADS])):
            idle.value = code.constant(0)
            for _ in code.repeat_while(state.claim):
                job, arrays = state.job_and_arrays()
                _run_chunk(code, job, arrays, state.update("sub", Field.BACK, 1) - 1)
                state.update("add", Field.FINISHED, 1)
        code.call("sched_yield", I32)
    code.finish()


def _function_at(address: Value, result: ir.Type, *parameters: ir.Type) -> ir.Value:
    return address.cast("inttoptr", ir.FunctionType(result, parameters).as_pointer()).ir


def _share_with_team(
    code: Code, job: Value, arrays: Value, chunks: Value, threads: Value, team: Value
) -> None:
    size, parallel, thread_number = map(team.word, range(3))
    own = code.stack(ir.ArrayType(I64, STATE_BYTES // 8))
    state = _State(code, own)
    state[Field.THREAD_NUMBER] = thread_number
    state.offer(job, arrays, chunks, threads)
    member = code.module.globals["member"]
    # The whole team is asked for, since OpenMP would end the threads that a smaller one leaves out.
    start = _function_at(parallel, VOID, member.type, POINTER, I32, I32)
    code.builder.call(start, [member, own.ir, size.cast("trunc", I32).ir, I32(0)])


def _emit_member(code: Code) -> None:
    state = _State(code, code.arguments[0])
    job, arrays = state.job_and_arrays()
    thread_number = _function_at(state[Field.THREAD_NUMBER], I32)
    number = Value(code, code.builder.call(thread_number, [])).cast("sext", I64)
    with code.when(number.equals(0)):
        state.run_from_front(job, arrays)
    with code.when((number > 0) & (number < state[Field.THREADS])):
        for _ in code.repeat_while(state.claim):
            _run_chunk(code, job, arrays, state.update("sub", Field.BACK, 1) - 1)
    code.finish()
