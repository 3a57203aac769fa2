"""Arrays that, like CuPy's, neither mix with NumPy's nor turn into them unasked."""

import threading
import weakref
from types import SimpleNamespace

import numpy as np
import scipy.sparse


class Thread(threading.local):
    current, capturing = 0, False


def _of_thread(name):
    return property(
        lambda card: getattr(card.thread, name),
        lambda card, value: setattr(card.thread, name, value),
    )


class Card:
    current, capturing = _of_thread("current"), _of_thread("capturing")

    def __init__(self):
        self.thread, self.free_bytes = Thread(), np.inf
        self.downloads, self.uploads = [], []  # sizes in bytes
        self.cards_used, self.graph_launches, self.library_calls = set(), 0, []
        self.alive = weakref.WeakValueDictionary()


CARD = Card()


class OutOfMemoryError(MemoryError):
    pass


class Device:
    compute_capability = "90"
    mem_info = property(lambda self: (CARD.free_bytes, np.inf))

    def __init__(self, number=None):
        self.id = CARD.current if number is None else number

    def __enter__(self):
        self.outer, CARD.current = CARD.current, self.id
        return self

    def __exit__(self, *exception):
        CARD.current = self.outer


def wrap(value):
    on_card = isinstance(value, np.ndarray | np.generic) or scipy.sparse.issparse(value)
    return ndarray(value[...] if isinstance(value, np.generic) else value) if on_card else value


def unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    assert not isinstance(value, np.ndarray), "a host array reached the device"
    if isinstance(value, ndarray):
        assert value.card == CARD.current, "an array was used from another card"
        return value.host
    return value


def on_card(function):
    def call(*arguments, device=None, **keywords):
        return wrap(function(*unwrap(arguments), **{k: unwrap(v) for k, v in keywords.items()}))

    return call


def numpy_function(name):
    attribute = getattr(np, name)
    return (
        attribute if isinstance(attribute, type) or not callable(attribute) else on_card(attribute)
    )


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    __cuda_array_interface__ = None

    def __init__(self, host):
        assert not CARD.capturing, "memory was allocated during a capture"
        if getattr(host, "nbytes", 0) > CARD.free_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {host.nbytes} bytes")
        self.host, self.card = host, CARD.current
        CARD.alive[id(self)] = self
        CARD.cards_used.add(self.card)

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return on_card(getattr(ufunc, method))(*inputs, **keywords)

    def __matmul__(self, other):
        return wrap(unwrap(self) @ unwrap(other))

    def __getattr__(self, name):
        if name.startswith("__") or name == "host":
            raise AttributeError(name)
        if name == "data" and isinstance(self.host, np.ndarray):
            return SimpleNamespace(ptr=self.host.ctypes.data)
        attribute = getattr(self.host, name)
        if callable(attribute):
            return lambda *a, **k: on_card(getattr(unwrap(self), name))(*a, **k)
        return wrap(attribute)

    def __getitem__(self, index):
        with self.device:  # A view stays on its array's card.
            return wrap(self.host[unwrap(index)])

    def __setitem__(self, index, value):
        unwrap(self)[unwrap(index)] = unwrap(value)

    def __dlpack__(self, **keywords):
        assert keywords["dl_device"] == (1, 0), "only a copy to the host is simulated"
        return self.get().__dlpack__(**keywords)

    def __len__(self):
        return len(self.host)

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    @property
    def device(self):
        return Device(self.card)

    def get(self):
        assert not CARD.capturing
        CARD.downloads.append(self.host.nbytes)
        return self.host.copy()

    def set(self, array, stream=None):
        assert not CARD.capturing
        assert (array.shape, array.dtype) == (self.shape, self.dtype)
        assert self.host.flags.c_contiguous
        CARD.uploads.append(array.nbytes)
        self.host[...] = array


def empty(shape, dtype, device=None):
    """Return memory full of set bits, which are NaN to floats."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 256, 0xFF, np.uint8)
    return ndarray(memory[-memory.ctypes.data % 256 :][:size].view(dtype).reshape(shape))


def asarray(array):
    if isinstance(array, ndarray):
        return array if array.card == CARD.current else ndarray(array.host.copy())
    CARD.uploads.append(np.asarray(array).nbytes)
    return ndarray(np.array(array))
