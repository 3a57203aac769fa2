import ctypes

import numpy as np

from ann_accel.backends.cpu import worker_pool
from ann_accel.backends.cpu.build import build
from ann_accel.backends.cpu.target import host


def test_no_wake_up_can_release_a_free_lock():
    """Python 3.15 aborts on that. Each lock is therefore held whenever no wake-up is under way."""
    calls = []
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    code = build(host(), "only the pool", worker_pool.include)
    pool = worker_pool.WorkerPool(
        code, ctypes.cast(entry, ctypes.c_void_p).value, np.zeros((3, 1), np.int64)
    )
    pool.start()
    try:
        callers_lock = int(pool._members[0, worker_pool._LOCK])
        assert not worker_pool._acquire_lock(callers_lock, 0)
        for _ in range(50):
            pool.run()
            assert not worker_pool._acquire_lock(callers_lock, 0)
    finally:
        pool.shutdown()
    assert len(calls) == 150
    assert not any(
        worker_pool._acquire_lock(lock, 0) for lock in pool._members[:, worker_pool._LOCK].tolist()
    )
