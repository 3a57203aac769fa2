"""Traces an array-API function into a graph, then fuses and schedules that graph as kernels.

    graph        the nodes and their operations
    tracer       the array that a traced function gets: its operators and its indexing
    trace        the `xp` that it gets, and `trace` itself
    functions    the functions of `xp` that are composed of others, such as `mean` and `clip`
    schedule     turns a graph into a plan: kernels, in stages
    per_sample   does all this for functions that take one row at a time

Whatever they do not cover raises `graph.UnsupportedError`, which names it.
"""
