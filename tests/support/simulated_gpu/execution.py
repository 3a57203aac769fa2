"""Kernels, compiled by g++ against `threads.h`, and the streams and graphs that order them."""

import ctypes
import subprocess
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .arrays import CARD

STREAMS = weakref.WeakValueDictionary()  # by address
_one_kernel_at_a_time = threading.Lock()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.recording = id(self), None
        STREAMS[self.ptr] = self

    def __enter__(self):
        self.outer, THREAD.stream = THREAD.stream, self
        return self

    def __exit__(self, *exception):
        THREAD.stream = self.outer

    def submit(self, work):
        assert CARD.capturing == (self.recording is not None), "work went to the wrong stream"
        self.recording.append(work) if CARD.capturing else work()

    def synchronize(self):
        assert not CARD.capturing

    def begin_capture(self):
        self.recording, CARD.capturing = [], True

    def end_capture(self):
        recording, self.recording, CARD.capturing = self.recording, None, False

        def launch():
            CARD.graph_launches += 1
            for work in recording:
                work()

        return SimpleNamespace(launch=launch)


class Thread(threading.local):
    stream = Stream()


THREAD = Thread()


class RawModule:
    def __init__(self, code, options):
        with tempfile.TemporaryDirectory() as folder:
            output, header = Path(folder, "kernels.so"), Path(__file__).with_name("threads.h")
            flags = ["-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fPIC", "-shared"]
            command = ["g++", *flags, "-include", header, "-o", output, "-x", "c++", "-"]
            subprocess.run(command, input=code, text=True, check=True)
            self.library = ctypes.CDLL(output)

    def get_function(self, name):
        def run(blocks, models, threads, arguments):
            padded = (ctypes.c_int64 * 4)(*arguments)
            with _one_kernel_at_a_time:
                diverged = self.library.launch(self.library[name], blocks, models, threads, padded)
            assert not diverged, "only some of a block's threads reached a barrier"

        def kernel(grid, block, arguments):
            assert all(type(argument) is np.int64 for argument in arguments)
            THREAD.stream.submit(partial(run, *grid, *block, arguments))

        kernel.compile = lambda: None
        return kernel
