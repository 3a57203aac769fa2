"""A GPU as an array library, for one fit or prediction: its stream, transfers and cached data."""

import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import array_api_compat.cupy as xp
import cupy
import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.backends.cuda import csr, device, transfers
from ann_accel.backends.eager import ArrayLibrary
from ann_accel.magnitudes import magnitudes


def _callers_stream(number: int) -> Any:
    """Return CuPy's current stream on a GPU, in a form that other threads can use too."""
    stream = cupy.cuda.get_current_stream(number)
    if stream != cupy.cuda.Stream.ptds:
        return stream
    # Each thread has its own default stream, but all of those keep in order with the legacy one.
    legacy = SimpleNamespace(__cuda_stream__=lambda: (0, cupy.cuda.runtime.streamLegacy))
    return cupy.cuda.Stream.from_external(legacy)


class GPU(ArrayLibrary):
    """CuPy on the GPU with this number, or on CuPy's current GPU if the number is None.

    Every thread works on the stream that was current where this was made. Work therefore follows
    whatever the caller has queued, and what the caller queues next follows it.
    """

    is_asynchronous = True

    def __init__(self, number: int | None) -> None:
        super().__init__(xp, self._upload, self._download, self._take)
        self.number: int = cupy.cuda.Device(number).id
        self._streams = [_callers_stream(i) for i in range(device.count())]
        self._lock = threading.RLock()
        self._open_scopes = 0
        self._kept: dict[Hashable, Any] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make the GPU and the stream current. The last scope to close frees what was kept."""
        with cupy.cuda.Device(self.number), transfers.using(self._streams[self.number]):
            with self._lock:
                self._open_scopes += 1
            try:
                yield
            except Exception as error:
                if not device.is_passing(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the arrays.
                if device.is_out_of_memory(error):
                    error.__traceback__ = None  # So do its functions, through their closures.
                self._kept.clear()
                cupy.get_default_memory_pool().free_all_blocks()
                if type(error) is MemoryError or not device.is_out_of_memory(error):
                    raise
                raise MemoryError(
                    f"The GPU ran out of memory ({error}). The data and the network must fit on "
                    'it: use float32, a smaller batch or network, or backend="cpu".'
                ) from None
            finally:
                with self._lock:
                    self._open_scopes -= 1
                    if not self._open_scopes:
                        self._kept.clear()

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return `make()`, which is cached under this key until the last scope closes."""
        with self._lock:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def share(self, array: Any) -> Any:
        if isinstance(array, cupy.ndarray) and array.device.id == self.number:
            return array
        key, kept = id(array), self._kept
        # The copy goes when the original does, so a stream of windows does not fill the GPU.
        watch = weakref.ref(array, lambda _: kept.pop(key, None))
        return self.once(key, lambda: (self._upload(array), watch))[0]

    def _upload(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return transfers.upload(array)
        if scipy.sparse.issparse(array):
            return csr.upload(array)
        if array.device.id == self.number:
            return array
        source = self._streams[array.device.id]
        with cupy.cuda.Device(array.device.id), transfers.using(source):
            array = cupy.ascontiguousarray(array)  # Nothing else can go from GPU to GPU.
            source.synchronize()
        moved = cupy.asarray(array)
        cupy.cuda.get_current_stream().synchronize()  # The other GPU may now reuse the memory.
        return moved

    def _download(self, array: Any) -> NDArray[Any]:
        return self.fetch([array])[0]

    def _take(self, array: Any, rows: Any) -> Any:
        if hasattr(array, "indptr"):
            return csr.take(array, rows)
        return array[transfers.upload(rows) if isinstance(rows, np.ndarray) else rows]

    def stage(self, array: Any) -> Any:
        with self.scope():
            return transfers.stage(array)

    def fetch(self, arrays: Sequence[Any]) -> list[NDArray[Any]]:
        """Download several arrays with one wait. Host arrays are returned as they are."""
        resident = [array for array in arrays if not isinstance(array, np.ndarray)]
        with self.scope():
            copies = iter(transfers.download(resident) if resident else ())
        return [array if isinstance(array, np.ndarray) else next(copies) for array in arrays]

    def keep(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return [transfers.duplicate(array) for array in arrays]

    def extremes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        with self._lock:  # Otherwise several threads would each compile the kernel.
            return [magnitudes(arrays)]

    def wait(self) -> None:
        self._streams[self.number].synchronize()

    def marker(self) -> Callable[[], bool]:
        event = self._streams[self.number].record()
        return lambda: event.done

    def room(self) -> float:
        with cupy.cuda.Device(self.number) as current:
            return current.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
