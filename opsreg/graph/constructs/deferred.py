"""A node that becomes plain ops only once more is known about its inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.core.caches import Cache
from opsreg.core.errors import OpError, Undecided
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Construct, Run, SequenceSpec, Unknown, spec_of_array
from opsreg.graph.passes.constants import folded
from opsreg.graph.runtime.context import Runtime, contents_key
from opsreg.graph.runtime.executor import Executor, signature
from opsreg.graph.runtime.placement import moved

CACHED_EXPANSIONS = 16


class Deferred(Construct):
    """It is tried again when a Session knows ranks and dtypes, and at last on the actual arrays."""

    def build(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """Add the nodes and give the outputs. Raises `Undecided` if too little is known."""
        raise NotImplementedError

    def expand(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value] | None:
        with suppress(Undecided), draft.all_or_nothing():
            return self.build(draft, inputs)
        return None

    def bind(self, runtime: Runtime) -> Run:
        return _Expansions(self, runtime)


@attrs.frozen(eq=False)
class CallWithNumbers(Deferred):
    """A call whose Python numbers wait for the dtype of the values beside them."""

    op: OpDef
    operands: tuple[Any, ...]
    """None in the place of each input."""
    attributes: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.op.name

    def build(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value]:
        values = iter(inputs)
        operands = [next(values) if x is None else x for x in self.operands]
        # A builder's own `op` would defer the call again.
        return as_tuple(Draft.op(draft, self.op, *operands, **self.attributes))


class _Expansions:
    def __init__(self, deferred: Deferred, runtime: Runtime) -> None:
        self.deferred = deferred
        self.runtime = runtime
        self.by_contents: frozenset[int] = frozenset()
        """The inputs whose contents have been asked for."""
        self.executors = Cache(CACHED_EXPANSIONS)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        while True:
            asked = self.by_contents
            contents = {i: np.array(moved(inputs[i], CPU)) for i in asked}
            key = (*map(signature, inputs), *((i, contents_key(x)) for i, x in contents.items()))
            executor: Executor | None = self.executors.entries.get(key)
            if executor is None and (executor := self._expand(inputs, contents)):
                self.executors.add({key: executor})
            if executor is not None:
                return executor([inputs[int(name)] for name in executor.graph.inputs])

    def _expand(self, inputs: Sequence[Any], contents: dict[int, Any]) -> Executor | None:
        """None if the contents of more inputs are needed, which are then noted."""
        draft = Draft(self.runtime.registry, fold=partial(folded, self.runtime))
        values: list[Value | None] = []
        for i, given in enumerate(inputs):
            if given is None or i in contents:
                values.append(None if given is None else draft.constant(contents[i]))
            else:
                spec = SequenceSpec() if isinstance(given, list) else spec_of_array(given)
                values.append(draft.input(str(i), spec))
        try:
            outputs = self.deferred.build(draft, values)
        except Unknown as unknown:
            sources = draft.graph([]).between([], [unknown.name]).inputs
            wanted = {int(name) for name in sources if not isinstance(inputs[int(name)], list)}
            if not wanted:
                raise OpError(str(unknown)) from None
            self.by_contents |= wanted
            return None
        return Executor(draft.graph([value.name for value in outputs]), self.runtime)
