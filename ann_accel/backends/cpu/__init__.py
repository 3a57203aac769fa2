"""Compiled execution on a CPU: a plan becomes vector code through LLVM, run by a team of threads.

`target` and `emit` wrap llvmlite. `layout` decides where values live and how work is tiled.
`products`, `sparse`, `loops`, `elementary` and `transfers` emit kernels, and `program` strings
them together. `team` holds the threads, and `runner` is what the rest of the package sees.
`serial` covers jobs that take one row at a time.
"""
