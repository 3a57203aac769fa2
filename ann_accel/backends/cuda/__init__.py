"""Execution on a CUDA GPU. CuPy is imported only once a GPU is asked for.

    the GPU      `device` finds one that works, and `gpu` is its array library, with
                 `transfers` for copies and `csr` for sparse matrices
    planning     `launches` cuts a plan into kernels and library calls, `layout` decides where its
                 values live, and `scalars` makes the table of each step's arguments
    writing C    `blocks`, `sources`, `loops` and `products` emit what a block of threads does, and
                 `program` joins that into one source
    running      `runner` holds a job's buffers, `graphs` captures and replays its steps, and
                 `cublas` binds the library for large products

The entry point is `loading`, or `per_sample` for jobs that take one row at a time. Both use
`checks` to compare a program with NumPy before its first use.
"""
