"""Execution on a CUDA GPU. CuPy is imported only once a GPU is asked for.

    the card     `device` finds one that works, and `card` offers it to eager and compiled
                 execution, with `transfers` for copies and `csr` for sparse matrices
    placing      `launches` cuts a plan into kernels and library calls, `layout` decides where its
                 values live, and `scalars` tabulates what kernels are told about each step
    writing C    `blocks`, `sources`, `loops` and `products` emit what a block of threads does, and
                 `program` joins that into one source
    running      `runner` holds a job's buffers, `graphs` captures and replays its steps, and
                 `cublas` binds the library for large products

The way in is `loading`, or `per_sample` for jobs that take one row at a time. Both use `checks`
to try a program against NumPy before it is trusted.
"""
