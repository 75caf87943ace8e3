"""CUDA graphs. A chunk is some eighty small passes, and from Python their kernels take longer to launch than to run."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from dreamserve.errors import StartupError, one_line

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=Hashable)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def record(run: Callable[[], None], sibling: Any) -> Any:
    """A graph that shares its working memory with another, if there is one, since only one runs at a time."""
    graph, memory = torch.cuda.CUDAGraph(), sibling.pool() if sibling else None
    try:
        # The outer context restores the stream, which a failed capture leaves changed.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, memory, capture_error_mode="thread_local"),
        ):
            run()
    except RuntimeError as error:
        if torch.__version__ >= "2.13":
            raise
        # Its allocators go on as if the capture were under way, and call into the dead graph (pytorch#180395).
        raise StartupError(
            f"a CUDA graph could not be captured ({one_line(error)}), and torch {torch.__version__} is not safe to "
            "use after that; install torch 2.13 or later, try another --attention, or use --compile false"
        ) from error
    return graph


class Graphs(Generic[Kind]):
    def __init__(self) -> None:
        self._graphs: dict[Kind, Any] = {}
        self._pool_address = 0

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(
        self,
        kinds: Iterable[Kind],
        pool: Tensor,
        run: Callable[[Kind], None],
        scramble: Callable[[Kind, int], list[Tensor]],
    ) -> None:
        """All of them, or with a warning none. `scramble` seeds a pass's inputs and outputs, and gives the outputs."""
        self._graphs, self._pool_address = {}, pool.data_ptr()
        graphs: dict[Kind, Any] = {}
        try:
            for kind in kinds:
                plain = partial(run, kind)
                scramble(kind, 0)
                plain()  # so that nothing compiles or plans during the capture
                graphs[kind] = record(plain, next(iter(graphs.values()), None))
                # On other inputs, so that a graph which has kept any of those that it was captured on cannot pass.
                results = []
                for launch in (plain, graphs[kind].replay):
                    outputs = scramble(kind, 1)
                    launch()
                    results.append(torch.cat([output.flatten().view(torch.uint8) for output in outputs]))
                if not torch.equal(*results):
                    raise RuntimeError(f"the graph of {kind} gives other numbers than the plain pass")
        except TorchDynamoException:
            raise
        except RuntimeError as error:
            log.warning("CUDA graphs cannot be used (%s); serving without them, which is slower", one_line(error))
        else:
            self._graphs = graphs

    def replay(self, kind: Kind, pool: Tensor) -> bool:
        """False if there is no graph of this kind for this pool."""
        found = kind in self._graphs and pool.data_ptr() == self._pool_address
        if found:
            self._graphs[kind].replay()
        return found

    @contextmanager
    def paused(self) -> Iterator[None]:
        graphs, self._graphs = self._graphs, {}
        try:
            yield
        finally:
            self._graphs = graphs
