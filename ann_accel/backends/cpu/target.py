"""The processor that code is generated for, and the step from LLVM IR to machine code."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

from ann_accel.forking import held_across_fork

LLVM_VERSION = llvm.llvm_version_info, llvmlite.__version__

# One program is built at a time, and a child process must not inherit a half-built one.
LOCK = held_across_fork(threading.RLock())
# llvmlite takes its own lock in every call: also when any thread frees old code, and for Numba.
with suppress(AttributeError):  # The lock is private, so a later version may rename it.
    held_across_fork(llvm.ffi.lib._lock._lock)
# The versions whose private functions `_emit_object` is known to call correctly.
_KNOWN_VERSIONS = tuple(f"0.{minor}." for minor in range(45, 51))

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def family(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vector_bytes(self) -> int:
        if self._has("avx512f"):
            return 64
        return 32 if self._has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.family == "x86_64" and self.vector_bytes < 64 else 32

    @property
    def has_bfloat16(self) -> bool:
        return self._has("avx512bf16")

    def _has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def machine(self) -> Any:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=1, jit=True
        )

    def compile(self, text: str) -> bytes:
        """Return the object file for some IR. Several threads may call this at once."""
        with (
            self.machine() as machine,
            llvm.create_context() as context,
            llvm.parse_assembly(text, context) as module,
        ):
            module.triple, module.data_layout = self.triple, str(machine.target_data)
            module.verify()
            _promote_variables(module, machine)
            return _emit_object(module, machine)


def _promote_variables(module: Any, machine: Any) -> None:
    """Turn variables into registers. No other pass pays, since the IR is already vectorised."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(0)))


def _emit_object(module: Any, machine: Any) -> bytes:
    """Do what `machine.emit_object` does, but without holding llvmlite's global lock.

    That lock protects LLVM contexts that threads share. Here each call has its own context and
    machine, which LLVM allows to be used in parallel. This step is most of the time to compile.
    """
    if not llvmlite.__version__.startswith(_KNOWN_VERSIONS):
        return machine.emit_object(module)
    lib = llvm.ffi.lib
    unlocked = lib.LLVMPY_TargetMachineEmitToMemory._cfn
    with llvm.ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    finally:
        lib.LLVMPY_DisposeMemoryBuffer(buffer)


@cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class MachineCode:
    """Object files, linked and loaded. Their functions stay valid while this object lives."""

    def __init__(self, target: Target, objects: Sequence[bytes]) -> None:
        self._addresses: dict[str, int] = {}
        self._functions: dict[str, Callable[..., None]] = {}
        with LOCK, llvm.parse_assembly("") as empty:  # An engine cannot be made without a module.
            empty.triple = target.triple
            self._engine = llvm.create_mcjit_compiler(empty, target.machine())
            self._engine.remove_module(empty)
            for content in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = self._engine.get_function_address(name)
        return self._addresses[name]

    def function(self, name: str, n_arguments: int) -> Any:
        """Return a ctypes function. Its arguments are addresses or 64-bit integers."""
        if name not in self._functions:
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)
            self._functions[name] = prototype(self.address(name))
        return self._functions[name]
