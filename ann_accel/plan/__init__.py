"""Runs a function once on symbolic arrays, then fuses and schedules what it recorded.

This is no general compiler. It knows the operations that the maths uses, and refuses the rest
by name. `graph` defines the record, `trace` makes it, and `schedule` turns it into kernels.
`per_sample` does the same for functions that take one row at a time.
"""
