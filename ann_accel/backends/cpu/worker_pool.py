"""A pool of threads that run one native function together, and the barrier between its stages.

Helpers stay in native code from the first call to the last, so they never wait for the GIL.
A waiting worker spins briefly and then sleeps on one of Python's own portable locks.
"""

import ctypes
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.target import MachineCode, Target
from ann_accel.backends.cpu.values import INT, INT32, POINTER, Index, Pointer, Value

# About 50 microseconds, which is what it costs to sleep and be woken.
SPINS = 3000

# The control block, in 64-bit words. Words that different workers write lie 128 bytes apart.
_ARRIVALS, _SIZE, _ENTRY, _ACQUIRE, _RELEASE, _MEMBERS = 0, 16, 17, 18, 19, 32
_ASLEEP, _LOCK, _TABLE, _MEMBER_WORDS = 0, 1, 2, 16
_SHUT_DOWN = 1 << 60  # added to the arrivals, which opens every barrier for good

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_LOCK_ADDRESSES = [
    ctypes.cast(function, ctypes.c_void_p).value or 0
    for function in (ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock)
]


def _member(control: Pointer, worker: Index) -> Pointer:
    return control + _MEMBERS + worker * _MEMBER_WORDS


def _lock_of(member: Pointer) -> Value:
    return (member + _LOCK).to(POINTER).load()


def _emit_wake_all(emit: Function, control: Pointer) -> None:
    with emit.loop(0, (control + _SIZE).load()) as worker:
        member = _member(control, worker)
        with emit.when((member + _ASLEEP).observe().not_equal(0)):
            claimed = (member + _ASLEEP).atomic("xchg", 0)
            with emit.when(claimed.not_equal(0)):
                emit.call((control + _RELEASE).load(), [_lock_of(member)])


def _emit_wait(emit: Function, target: Target, control: Pointer, worker: Value) -> None:
    size, member = (control + _SIZE).load(), _member(control, worker)
    ticket = (control + _ARRIVALS).atomic("add", 1)
    goal = ((ticket // size + 1) * size).at_most(_SHUT_DOWN)
    with emit.when((ticket + 1).equal(goal)):
        _emit_wake_all(emit, control)
    with emit.loop(0, _SHUT_DOWN):
        with emit.loop(0, SPINS):
            emit.return_if((control + _ARRIVALS).observe() >= goal)
            if target.family == "x86_64":
                emit.call("llvm.x86.sse2.pause", [])
            elif target.family == "aarch64":
                emit.call("llvm.aarch64.isb", [emit.value(15, INT32)])
        (member + _ASLEEP).atomic("xchg", 1)
        with emit.when((control + _ARRIVALS).observe() >= goal):
            # If another worker has cleared the flag, it releases the lock, so wait for that.
            emit.return_if((member + _ASLEEP).atomic("xchg", 0).not_equal(0))
        emit.call((control + _ACQUIRE).load(), [_lock_of(member), emit.value(1, INT32)], INT32)


def _functions(module: Module, _name: str) -> None:
    """Emit the pool's native functions. Each takes the control block and a worker's number."""
    with Function(module, "pool.barrier", [POINTER, INT]) as emit:
        _emit_wait(emit, module.target, Pointer(emit.arguments[0], INT), emit.arguments[1])

    with Function(module, "pool.work", [POINTER, INT]) as emit:
        control, worker = Pointer(emit.arguments[0], INT), emit.arguments[1]
        emit_barrier(emit, control, worker)
        emit.return_if((control + _ARRIVALS).observe() >= _SHUT_DOWN)
        table = (_member(control, worker) + _TABLE).to(POINTER).load()
        emit.call((control + _ENTRY).load(), [table])
        emit_barrier(emit, control, worker)

    with Function(module, "pool.serve", [POINTER, INT]) as emit, emit.loop(0, _SHUT_DOWN):
        emit.call("pool.work", emit.arguments)
        emit.return_if((Pointer(emit.arguments[0], INT) + _ARRIVALS).observe() >= _SHUT_DOWN)

    with Function(module, "pool.shutdown", [POINTER, INT]) as emit:
        (Pointer(emit.arguments[0], INT) + _ARRIVALS).atomic("add", _SHUT_DOWN)
        _emit_wake_all(emit, Pointer(emit.arguments[0], INT))


def include(module: Module) -> None:
    """Link the pool's native functions into a module's code."""
    module.routine(_functions)


def emit_barrier(emit: Function, control: Pointer, worker: Value) -> None:
    emit.call("pool.barrier", [control, worker])


class WorkerPool:
    """The calling thread, which is worker 0, and a helper thread for each further table.

    `code` must `include` the pool's functions. `entry` is the address of what the workers call.
    """

    def __init__(self, code: MachineCode, entry: int, tables: NDArray[np.int64]) -> None:
        self._code = code  # Helpers hold the pool, and so keep alive the code that they run.
        self._control = np.zeros(_MEMBERS + len(tables) * _MEMBER_WORDS, np.int64)
        self._control[_SIZE], self._control[_ENTRY] = len(tables), entry
        self._members = self._control[_MEMBERS:].reshape(len(tables), _MEMBER_WORDS)
        self._members[:, _TABLE] = [table.ctypes.data for table in tables]
        self._helpers: list[threading.Thread] = []
        self.address, self.size = self._control.ctypes.data, len(tables)
        self._serve, self._work, self._shutdown = (
            code.function(name, 2) for name in ("pool.serve", "pool.work", "pool.shutdown")
        )

    def start(self) -> None:
        if self.size == 1:  # A single worker never waits, so it needs no lock.
            return
        self._control[_ACQUIRE], self._control[_RELEASE] = _LOCK_ADDRESSES
        for worker in range(self.size):
            self._members[worker, _LOCK] = lock = _allocate_lock()
            # A worker sleeps by acquiring its lock, and is woken by a release. The lock must be
            # held in between, since Python 3.15 aborts on the release of a free one.
            _acquire_lock(lock, 0)
            # Helpers hold the pool, so the locks outlive even one that an interrupt left unjoined.
            weakref.finalize(self, _free_lock, lock).atexit = False
        for worker in range(1, self.size):
            helper = threading.Thread(target=self._help, args=(worker,), daemon=True)
            helper.start()
            self._helpers.append(helper)

    def has_lost_helpers(self) -> bool:
        """Tell whether the process has forked since the start, which a helper cannot survive."""
        return bool(self._helpers) and not self._helpers[0].is_alive()

    def _help(self, worker: int) -> None:
        self._serve(self.address, worker)

    def run(self) -> None:
        """Have every worker call the entry with its table, and wait for them all."""
        self._work(self.address, 0)

    def shutdown(self) -> None:
        self._shutdown(self.address, 0)
        for helper in self._helpers:
            helper.join()
