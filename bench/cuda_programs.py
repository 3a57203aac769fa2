"""Generates the CUDA C for a job and compiles it with NVRTC, which needs no GPU."""

import math
from typing import NamedTuple

import numpy as np

from ann_accel.backends.compiled import Signature, plan_for
from ann_accel.backends.cuda.launches import large_products
from ann_accel.backends.cuda.program import Variant, generate
from ann_accel.core.activations import ACTIVATIONS
from ann_accel.core.losses import LOSSES
from ann_accel.core.objective import LossScalars, Objective
from ann_accel.core.optimizers import ADAM
from ann_accel.core.sequential import multilayer
from ann_accel.core.steps import Train, UpdateScalars
from ann_accel.datasets.examples import Examples
from ann_accel.training.executor import make_job

ADAM_SETTINGS = 4


def training_job(sizes, batch):
    """Return the job of a default float32 classifier with these layers. Its numbers are zeros."""
    network = multilayer(tuple(sizes), ACTIVATIONS["relu"])
    state = [np.broadcast_to(np.float32(0), shape) for shape in network.shapes] * 3
    examples = Examples(np.zeros((1, sizes[0]), np.float32), np.zeros((1, 1), np.uint8))
    function = Train(Objective(network, LOSSES["log_loss"], capped=True), ADAM)
    n_scalars = len(LossScalars._fields) + len(UpdateScalars._fields) + ADAM_SETTINGS
    return make_job(function, state, examples, n_scalars, batch)


def program_for(job, precision=None):
    """Return the program that a card would run, if the job's data were aligned on it."""
    signature = Signature.of(job)
    large = large_products(plan_for(signature), job.max_rows)
    pack_sizes = tuple(
        math.gcd(source.width, 4, 16 // source.dtype.itemsize) if source.adjacent else 1
        for source in signature.sources
    )
    precision = precision if large and precision else signature.dtype.name
    return generate(Variant(signature, large, precision, pack_sizes, bool(large)))


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    log: str  # with each kernel's registers and spills


def compiled_by_nvrtc(source, architecture):
    from cuda.bindings import nvrtc

    _, handle = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [f"--gpu-architecture={architecture}".encode(), b"-ftz=true", b"--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)

    def output(name):
        content = b" " * getattr(nvrtc, f"nvrtcGet{name}Size")(handle)[1]
        getattr(nvrtc, f"nvrtcGet{name}")(handle, content)
        return content

    try:
        log = output("ProgramLog").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(log)
        return Compiled(output("PTX").decode(), output("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
