"""Judge the generated CUDA kernels without a GPU, by their sm_90 code and the bytes they move."""

import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from cuda_programs import compiled_by_nvrtc, program_for, training_job
from workloads import workload

from ann_accel.backends.cuda.layout import Buffer
from ann_accel.plan.graph import ROWS

NETWORKS = ["64-100-10/200", "784-100-10/200", "784-256-128-10/128"]
NETWORKS += ["784-1024-1024-10/1024/bfloat16", "1024-4096-4096-4096-100/8192/bfloat16"]
COLUMNS = ["layers/batch", "kernels", "cuBLASLt calls", "bytes an activation"]
COLUMNS += ["128-bit loads", "128-bit stores", "double instructions", "spilled bytes"]


def instructions(cubin):
    (nvdisasm,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output([nvdisasm, "--print-code", file.name], text=True)
    return re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", listing)


def activation_bytes(layout, hidden):
    """Count a step's global traffic for each hidden unit of a row, but for products' operands."""
    places = [place for call in layout.calls for place in layout.destinations(call.result)]
    for kernel in (kernel for segment in layout.segments for kernel in segment.kernels):
        places += [place for node in kernel.nodes for place in layout.destinations(node)]
        if kernel.is_loop or kernel.nodes[0].detail == "1b":
            places += [layout.source(node, kernel) for node in layout.inputs(kernel)]
    strides = {-(-width // 8) * 8 for width in hidden}
    buffers = [p for p in places if isinstance(p, Buffer) and p.height == ROWS]
    moved = sum(buffer.nbytes({ROWS: 1}, 4) for buffer in buffers if buffer.stride in strides)
    return moved / sum(hidden)


if __name__ == "__main__":
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for work in map(workload, sys.argv[1:] or NETWORKS):
        program = program_for(training_job(work.layers, work.batch), work.precision)
        layout, compiled = program.layout, compiled_by_nvrtc(program.source, "sm_90")
        code = instructions(compiled.cubin)
        cells = [work, len(layout.launches) - len(layout.calls), len(layout.calls)]
        cells.append(round(activation_bytes(layout, work.layers[1:-1])))
        patterns = (r"LDG.*\.128", r"STG.*\.128", r"D(ADD|MUL|FMA|SETP)|.*F64")
        cells += [sum(bool(re.match(pattern, line)) for line in code) for pattern in patterns]
        cells.append(sum(map(int, re.findall(r"(\d+) bytes spill stores", compiled.log))))
        print("|", " | ".join(map(str, cells)), "|", flush=True)
