"""One calling convention over the TFLite interpreters and onnxruntime."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Union

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Signature
from attn_runtime.device.locks import SafeLock
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.interpreters.tflite_file import open_file
from attn_runtime.interpreters.tflite_graph import TFLiteGraph

MAX_IDLE_GRAPHS = 3  # kept when another is loaded, besides one for each thread
# Each loaded step packs the weights. Two, for chunks and for single positions, stay whatever their size.
MIN_STEP_GRAPHS, STEP_GRAPH_BYTES = 2, 64 << 20
MICRO_BYTES = 4 << 20  # of arena, beyond twice the file's own memory

Source = Union[bytes, tuple[Bundle, str]]  # a model file, or its place in a bundle


class Route(NamedTuple):
    """How to call a stream's start or step."""

    entry: Signature
    selector: Arrays  # the input that picks this entry point of an ONNX file, if it has several
    graph: str
    threads: int


class Interpreter(ABC):
    """Loads what a call needs when it first needs it. Any number of threads may call it."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        self._runtime, self._source, self._threads, self._lock = runtime, source, threads, SafeLock()
        with self._loading():
            self._module = importlib.import_module(runtimes.MODULES[runtime])

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (AttnError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise AttnError(
                f"{self._runtime} could not load the model: {first_line(error)}. Run the `doctor` command."
            ) from error

    @abstractmethod
    def prepare(self, graph: str, threads: int) -> None:
        """Load a graph now, so that a failure shows early."""

    @abstractmethod
    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        """Run one graph on inputs of exactly its types."""

    @abstractmethod
    def step(self, route: Route, inputs: Arrays, cache: KVCache | None, update: Update | None) -> Arrays:
        """Run a stream's start on these inputs, or its step on them and on the `cache`, and update that."""

    def copy_of(self, cache: KVCache) -> KVCache:
        return cache.copy()


class _TFLite(Interpreter):
    """One loaded graph serves one call at a time, so concurrent calls get one each, over the same file.

    A call takes out the graphs that it may touch, and puts them back as its last act. So whatever an
    exception leaves half done is dropped, and the next call loads it anew.
    """

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        self._file = open_file(source)
        self._max_step_graphs = max(MIN_STEP_GRAPHS, STEP_GRAPH_BYTES // self._file.size)
        self._idle: list[tuple[str, int, Any]] = []  # graph, threads and runner; the longest unused first
        self._core_lock, self._all_cores_lock = SafeLock(threads), SafeLock()
        self._step_graphs: dict[str, dict[str, TFLiteGraph]] = {}  # by entry and name, in the same order
        self._step_lock = SafeLock()  # streams take turns on one copy of the weights

    def _take_idle(self, graph: str, threads: int) -> Any:
        for index in range(len(self._idle) - 1, -1, -1):
            if self._idle[index][:2] == (graph, threads):
                return self._idle.pop(index)[2]
        del self._idle[: -(MAX_IDLE_GRAPHS + self._threads)]
        return None

    def _load(self, graph: str, threads: int, is_alone: bool = False) -> Any:
        return self._file.load(graph, partial(self._module.Interpreter, num_threads=threads), is_alone)

    def _take(self, graph: str, threads: int) -> Any:
        if idle := self._lock.run(self._take_idle, graph, threads):
            return idle
        with self._loading():
            interpreter = self._load(graph, threads)
            if len(interpreter.get_signature_list()) == 1:
                loaded = TFLiteGraph(interpreter, graph)
                loaded.prepare({})
                return loaded
            interpreter.allocate_tensors()  # with loops, only a signature runner reaches every graph
            runner = interpreter.get_signature_runner(graph)
            return lambda arrays: runner(**arrays)

    def prepare(self, graph: str, threads: int) -> None:
        self._idle.append((graph, threads, self._take(graph, threads)))

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        threads = threads or self._threads
        lock = self._core_lock if threads == 1 else self._all_cores_lock
        return lock.run(self._call, graph, inputs, threads)

    def _call(self, graph: str, inputs: Arrays, threads: int) -> Arrays:
        self._file.require_intact()
        loaded = self._take(graph, threads)
        outputs: Arrays = loaded(inputs)
        self._idle.append((graph, threads, loaded))
        return outputs

    def step(self, route: Route, inputs: Arrays, cache: KVCache | None, update: Update | None) -> Arrays:
        return self._step_lock.run(self._step, route, inputs, cache, update)

    def copy_of(self, cache: KVCache) -> KVCache:
        return self._step_lock.run(cache.copy)  # it may be in a graph's tensors

    def _step(self, route: Route, inputs: Arrays, cache: KVCache | None, update: Update | None) -> Arrays:
        self._file.require_intact()
        graphs = self._step_graphs.pop(route.entry.name, {})  # all, as the cache may have to leave another
        if cache:
            cache.flush()
        graph = graphs.pop(route.graph, None)
        if graph is None:
            for name in list(graphs)[: 1 - self._max_step_graphs]:
                graphs.pop(name).evict_cache()
            updates = [state.update for state in route.entry.state] if cache else []
            with self._loading():
                interpreter = self._load(route.graph, route.threads, is_alone=True)
                graph = TFLiteGraph(interpreter, route.graph, updates)
        outputs = graph(inputs, cache, update)
        graphs[route.graph] = graph
        self._step_graphs[route.entry.name] = graphs
        return outputs


class _Onnx(Interpreter):
    """A session serves concurrent calls from one copy of the weights, and picks its graph by shape."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        self._sessions: dict[int, tuple[Any, list[str]]] = {}

    def prepare(self, graph: str, threads: int) -> None:
        self._lock.run(self._load, threads)

    def _load(self, threads: int) -> None:
        with self._loading():
            if threads not in self._sessions:
                options = self._module.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                # With it, releases 1.16 and 1.17 get some graphs wrong from the second call on.
                options.enable_mem_pattern = runtimes.release_numbers(self._module.__version__) >= (1, 19)
                source = self._source
                held: Any = nullcontext(source) if isinstance(source, bytes) else source[0].located(source[1])
                with held as model:
                    session = self._module.InferenceSession(model, options, ["CPUExecutionProvider"])
                self._sessions[threads] = session, [output.name for output in session.get_outputs()]

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        session, names = self._session(threads or self._threads)
        return dict(zip(names, session.run(names, inputs)))

    def step(self, route: Route, inputs: Arrays, cache: KVCache | None, update: Update | None) -> Arrays:
        names, feed = [spec.name for spec in route.entry.outputs], inputs | route.selector
        if cache:
            cache.flush()
            feed |= cache.arrays()
        outputs = dict(zip(names, self._session(route.threads)[0].run(names, feed)))
        if cache and update:
            cache.update({name: array.view for name, array in outputs.items()}, update)
        return outputs

    def _session(self, threads: int) -> tuple[Any, list[str]]:
        if threads not in self._sessions:
            try:
                self.prepare("", threads)
            except (AttnError, OSError):
                if not self._sessions:
                    raise
                # The file was overwritten since it was loaded. The other session gives the same answers.
                self._sessions[threads] = next(iter(self._sessions.values()))
        return self._sessions[threads]


class _Micro(Interpreter):
    """It knows tensors only by their order, which in our files is the signature's."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        assert not isinstance(source, bytes), "only a bundle says what the tensors are called"
        bundle, file = source
        self._signature = bundle.manifest.signature
        arena = 2 * bundle.manifest.variants[0].memory_bytes + MICRO_BYTES
        with self._loading():
            self._graph = self._module.runtime.Interpreter.from_bytes(bundle.read(file), arena_size=arena)

    def prepare(self, graph: str, threads: int) -> None:
        pass

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        return self._lock.run(self._call, inputs)

    def _call(self, inputs: Arrays) -> Arrays:
        for index, spec in enumerate(self._signature.inputs):
            self._graph.set_input(inputs[spec.name], index)
        self._graph.invoke()
        return {
            spec.name: self._graph.get_output(index) for index, spec in enumerate(self._signature.outputs)
        }

    def step(self, route: Route, inputs: Arrays, cache: KVCache | None, update: Update | None) -> Arrays:
        raise AssertionError("no file for TFLite Micro streams")


def open_interpreter(runtime: str, source: Source, threads: int) -> Interpreter:
    if runtime == runtimes.TFLITE_RUNTIME and not np.__version__.startswith("1."):
        raise AttnError(
            f"tflite-runtime needs numpy 1.x and found {np.__version__}. Run `pip install 'numpy<2'`."
        )
    kind: Any = {runtimes.ONNXRUNTIME: _Onnx, runtimes.TFLITE_MICRO: _Micro}.get(runtime, _TFLite)
    interpreter: Interpreter = kind(runtime, source, threads)
    return interpreter
