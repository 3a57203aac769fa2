"""Compiled execution on a CPU: LLVM turns a plan into vector code, and a worker pool runs it.

    writing IR   `values` and `emit` write it
    compiling    `build` gets machine code, from `disk_cache` or by having `target` compile IR
    placing      `layout` decides where values live and how work is tiled, `memory` allocates
                 the buffers, and `frame` is how a kernel finds them
    kernels      `products` and `sparse` multiply, with `copies` for transposed or `bfloat16`
                 operands; `loops` fuses the operations in `elementary`; `transfers` moves rows
                 in and out; `program` joins them all into one function
    threads      `worker_pool` holds them, and `thread_tuner` decides how many

The entry point is `runner`, or `per_sample` for jobs that take one row at a time. `shuffle` is
independent of both: it is a faster `RandomState.shuffle`.
"""
