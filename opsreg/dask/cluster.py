"""A Session on every worker of a Dask cluster."""

import pickle
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Self

import distributed
from dask.delayed import delayed

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.locks import Lock
from opsreg.core.opdef import as_names
from opsreg.graph import Session


class ClusterSession:
    """Sends a Session once to each of a client's workers, and to each that joins later.

    The workers keep it, with the plans that it makes, until `close` or the end of a `with` block.
    """

    def __init__(self, session: Session, client: distributed.Client) -> None:
        if not isinstance(session, Session):
            raise Mismatch("session", "an opsreg.Session", type(session).__name__)
        if not isinstance(client, distributed.Client):
            raise Mismatch("client", "a distributed.Client", type(client).__name__)
        self._graph = session.graph
        self._client: Any = client
        self._name = f"opsreg-session-{uuid.uuid4().hex}"
        # Scattered data would not do: the cluster drops spare copies and sends them again.
        self._client.register_plugin(_Resident(pickle.dumps(session)), self._name)
        self._is_open = True

    def map(
        self, batches: Iterable[Mapping[str, Any]], fetch: Iterable[str] | None = None
    ) -> list[distributed.Future[dict[str, Any]]]:
        """Start `Session.run(batch, fetch)` for each batch, and give the futures in order.

        A feed that is a Dask array is computed on the cluster, and reaches the Session whole.
        """
        if not self._is_open:
            raise OpError("this ClusterSession is closed")
        names = self._graph.outputs if fetch is None else as_names(fetch)
        self._graph.require(names)
        runs = []
        for batch in batches:
            if not isinstance(batch, Mapping):
                raise Mismatch("batches", "a dict of feeds for each batch", type(batch).__name__)
            runs.append(delayed(_run_batch, pure=False)(self._name, dict(batch), names))
        return list(self._client.compute(runs))

    def close(self) -> None:
        """Free the workers' copies. Batches that have not started yet will fail."""
        if self._is_open:
            self._is_open = False
            self._client.unregister_worker_plugin(self._name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Resident(distributed.WorkerPlugin):
    """Unpickles at the first batch, so that a worker that lacks an op or a GPU fails only that."""

    def __init__(self, pickled: bytes) -> None:
        self._held: bytes | Session = pickled

    def setup(self, worker: distributed.Worker) -> None:
        self._lock = Lock()

    def session(self) -> Session:
        with self._lock:
            if isinstance(self._held, bytes):
                session: Session = pickle.loads(self._held)
                self._held = session
            return self._held


def _run_batch(name: str, feeds: Mapping[str, Any], fetch: Iterable[str]) -> dict[str, Any]:
    resident = distributed.get_worker().plugins.get(name)
    if not isinstance(resident, _Resident):
        raise OpError("the ClusterSession was closed before this batch ran")
    return resident.session().run(feeds, fetch)
