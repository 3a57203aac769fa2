"""Compiled execution on a CPU: a plan becomes vector code through LLVM, run by a team of threads.

    writing IR   `values` and `emit` write it, and `target` compiles it for this processor
    placing      `layout` decides where values live and how work is tiled, `memory` allocates
                 that, and `frame` is what a kernel sees of it
    kernels      `products` and `sparse` multiply, with `copies` for transposed or `bfloat16`
                 operands; `loops` fuses the operations in `elementary`; `transfers` moves rows
                 in and out; `program` strings them all together
    threads      `team` holds them, and `staffing` decides how many

The way in is `runner`, or `per_sample` for jobs that take one row at a time. `shuffle` stands
apart: it is a faster `RandomState.shuffle`.
"""
