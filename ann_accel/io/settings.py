"""Settings as text that is the same in every process, so that two processes can compare theirs.

Released checkpoints hold this text, so it must not change.
"""

import json
import re
import zlib
from numbers import Number

import numpy as np


def as_text(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return str(sorted(map(as_text, value.items())))
    if isinstance(value, list | tuple | range):
        return f"({', '.join(map(as_text, value))})"
    if value is None or isinstance(value, str | Number | np.generic):
        return repr(value).removesuffix(".0")
    if isinstance(value, np.random.RandomState):
        state = json.dumps(value.get_state(legacy=False), default=np.ndarray.tolist)
        return f"RandomState({zlib.crc32(state.encode())})"
    if code := getattr(value, "__code__", None):
        body = code.co_code + as_text(code.co_consts + code.co_names).encode()
        return f"{code.co_name}({zlib.crc32(body)})"
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))  # Addresses differ from run to run.
