"""Threads that run one native function together, and the barrier that keeps them in step.

Helpers stay in native code from the first call to the last, so they never wait for the GIL.
A waiting worker spins briefly and then sleeps on one of Python's own portable locks.
"""

import ctypes
import threading
import weakref
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ann_accel.backends.cpu.emit import INT, INT32, POINTER, VOID, Function, Index, Pointer, Value
from ann_accel.backends.cpu.target import LOCK, MachineCode, Target, host

# About 50 microseconds, which is what it costs to sleep and be woken.
SPINS = 3000

# The control block, in 64-bit words. Words that different workers write lie 128 bytes apart.
_ARRIVALS, _SIZE, _ENTRY, _MEMBERS = 0, 16, 17, 32
_ASLEEP, _LOCK, _TABLE, _MEMBER_WORDS = 0, 1, 2, 16
_DISBANDED = 1 << 60  # added to the arrivals, which opens every barrier for good

_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def _atomic(operation: str, place: Pointer, value: int) -> Value:
    builder = place.address.emit.builder
    return place.address.wrap(
        builder.atomic_rmw(operation, place.address.ir, INT(value), "seq_cst")
    )


def _observe(place: Pointer) -> Value:
    builder = place.address.emit.builder
    return place.address.wrap(builder.load_atomic(place.address.ir, "seq_cst", 8, typ=INT))


def _member(control: Pointer, worker: Index) -> Pointer:
    return control + _MEMBERS + worker * _MEMBER_WORDS


def _call_lock(emit: Function, verb: str, member: Pointer, *flags: Value) -> None:
    function = getattr(ctypes.pythonapi, f"PyThread_{verb}_lock")
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    emit.call(address, [(member + _LOCK).to(POINTER).load(), *flags], INT32 if flags else VOID)


def _emit_wake_all(emit: Function, control: Pointer) -> None:
    with emit.loop(0, (control + _SIZE).load()) as worker:
        member = _member(control, worker)
        with emit.when(_observe(member + _ASLEEP).not_equal(0)):
            claimed = _atomic("xchg", member + _ASLEEP, 0)
            with emit.when(claimed.not_equal(0)):
                _call_lock(emit, "release", member)


def _emit_wait(emit: Function, target: Target, control: Pointer, worker: Value) -> None:
    size, member = (control + _SIZE).load(), _member(control, worker)
    ticket = _atomic("add", control + _ARRIVALS, 1)
    goal = ((ticket // size + 1) * size).at_most(_DISBANDED)
    with emit.when((ticket + 1).equal(goal)):
        _emit_wake_all(emit, control)
    with emit.loop(0, _DISBANDED):
        with emit.loop(0, SPINS):
            emit.return_if(_observe(control + _ARRIVALS) >= goal)
            if target.family == "x86_64":
                emit.call("llvm.x86.sse2.pause", [])
            elif target.family == "aarch64":
                emit.call("llvm.aarch64.isb", [emit.value(15, INT32)])
        _atomic("xchg", member + _ASLEEP, 1)
        with emit.when(_observe(control + _ARRIVALS) >= goal):
            # Whoever clears the flag owes the lock one release, unless it is the sleeper itself.
            emit.return_if(_atomic("xchg", member + _ASLEEP, 0).not_equal(0))
        _call_lock(emit, "acquire", member, emit.value(1, INT32))


def team_module(target: Target) -> ir.Module:
    module = ir.Module()
    with Function(module, "barrier", [POINTER, INT]) as emit:
        _emit_wait(emit, target, Pointer(emit.arguments[0], INT), emit.arguments[1])

    with Function(module, "work", [POINTER, INT]) as emit:
        control, worker = Pointer(emit.arguments[0], INT), emit.arguments[1]
        emit.call("barrier", emit.arguments)
        emit.return_if(_observe(control + _ARRIVALS) >= _DISBANDED)
        table = (_member(control, worker) + _TABLE).to(POINTER).load()
        emit.call((control + _ENTRY).load(), [table])
        emit.call("barrier", emit.arguments)

    with Function(module, "serve", [POINTER, INT]) as emit, emit.loop(0, _DISBANDED):
        emit.call("work", emit.arguments)
        emit.return_if(_observe(Pointer(emit.arguments[0], INT) + _ARRIVALS) >= _DISBANDED)

    with Function(module, "disband", [POINTER, INT]) as emit:
        _atomic("add", Pointer(emit.arguments[0], INT) + _ARRIVALS, _DISBANDED)
        _emit_wake_all(emit, Pointer(emit.arguments[0], INT))
    return module


@cache
def _code() -> MachineCode:
    return MachineCode(host(), team_module(host()))


@cache
def _function(name: str) -> Any:
    with LOCK:
        return _native(_code().address(name))


def emit_barrier(emit: Function, control: Pointer, worker: Value) -> None:
    emit.call(_code().address("barrier"), [control, worker])


class Team:
    """The calling thread, which is worker 0, and a helper for each further table."""

    def __init__(self, entry: int, tables: NDArray[np.int64]) -> None:
        self._control = np.zeros(_MEMBERS + len(tables) * _MEMBER_WORDS, np.int64)
        self._control[_SIZE], self._control[_ENTRY] = len(tables), entry
        self._members = self._control[_MEMBERS:].reshape(len(tables), _MEMBER_WORDS)
        self._members[:, _TABLE] = [table.ctypes.data for table in tables]
        self._helpers: list[threading.Thread] = []
        self.address, self.size = self._control.ctypes.data, len(tables)
        # Looked up now, so that helpers never compile and disbanding cannot fail.
        self._serve, self._work, self._disband = map(_function, ("serve", "work", "disband"))

    def start(self) -> None:
        if self.size == 1:  # It never waits.
            return
        for worker in range(self.size):
            # A new lock is free, so a worker's first sleep ends at once and it looks again.
            self._members[worker, _LOCK] = lock = _allocate_lock()
            # Helpers hold the team, so the locks outlive even one that an interrupt left unjoined.
            weakref.finalize(self, _free_lock, lock).atexit = False
        for worker in range(1, self.size):
            helper = threading.Thread(target=self._help, args=(worker,), daemon=True)
            helper.start()
            self._helpers.append(helper)

    def _help(self, worker: int) -> None:
        self._serve(self.address, worker)

    def run(self) -> None:
        """Have every worker call the entry with its table, and wait for them all."""
        self._work(self.address, 0)

    def disband(self) -> None:
        self._disband(self.address, 0)
        for helper in self._helpers:
            helper.join()
