"""Execution on a CUDA GPU. Nothing here imports CuPy until a GPU is asked for.

`device` finds a card and offers it to eager execution. For compiled execution, `layout` cuts a
plan into launches and places its values, `blocks`, `sources`, `loops` and `products` emit what a
block of threads does, and `program` joins that into CUDA C. `cublas` binds the library for large
products, and `runner` replays whole steps as graphs. `serial` covers jobs that take
one row at a time.
"""
