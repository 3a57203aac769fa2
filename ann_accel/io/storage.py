"""The file format of models and checkpoints: safetensors, with everything else as JSON.

The metadata has `format`, `version`, `kind`, the JSON `content`, and a `sha256` of the content and
the tensors. In the content, a JSON object has one key, which names the type that its value encodes.
Reading builds only the types that are listed here, so a file can never make code run.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import scipy.sparse

from ann_accel import files
from ann_accel.io import v1

FORMAT, VERSION = "ann_accel", 2

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_TENSOR_TYPES = {np.dtype(code) for code in "?bhiqBHIQefd"}


def generator(state: dict[str, Any]) -> np.random.RandomState:
    name = _GENERATORS[_GENERATORS.index(state["bit_generator"])]
    random = np.random.RandomState(getattr(np.random, name)(0))
    random.set_state(state)
    return random


def encoded(value: Any, tensors: dict[str, Any], name: str = "") -> Any:
    """Return a value as JSON can hold it, and add its arrays of numbers to `tensors`."""

    def each(items: Any) -> list[Any]:
        return [encoded(item, tensors, f"{name}.{i}") for i, item in enumerate(items)]

    match value:
        case np.generic():
            return {"scalar": _array(np.asarray(value), None, name)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return each(value)
        case tuple() | range():
            return {"tuple": each(value)}
        case dict():
            labels = [key if str(key).isidentifier() else i for i, key in enumerate(value)]
            items = zip(labels, value.values(), strict=True)
            values = [
                encoded(item, tensors, f"{name}.{label}".lstrip(".")) for label, item in items
            ]
            return {"dict": [each(value), values]}
        case np.ndarray():
            return _array(value, tensors, name)
        case np.random.RandomState():
            return {"random": encoded(value.get_state(legacy=False), tensors, name)}
        case scipy.sparse.csr_matrix():
            return {"csr": each([value.data, value.indices, value.indptr, value.shape])}
    raise TypeError(f"{name} holds a {type(value).__name__}, which cannot be saved.")


def _array(array: Any, tensors: dict[str, Any] | None, name: str) -> Any:
    if tensors is not None and array.dtype in _TENSOR_TYPES and array.ndim and array.size:
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous  # BLAS rounds by it.
        if name in tensors:
            name += "'" * len(tensors)
        tensors[name] = np.ascontiguousarray(array.T if transposed else array)
        return {"transposed" if transposed else "tensor": name}
    if array.dtype.kind not in "biufUSOMmT":
        raise TypeError(f"{name} holds {array.dtype}, which cannot be saved.")
    items = (array.astype(np.int64) if array.dtype.kind in "Mm" else array).ravel().tolist()
    dtype = "T" if array.dtype.kind == "T" else array.dtype.str
    return {"array": [dtype, array.shape, encoded(items, {}, name)]}


def _decoded(value: Any, tensors: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, inner),) = value.items()
    match tag, _decoded(inner, tensors):
        case "tensor", name:
            return tensors[name]
        case "transposed", name:
            return tensors[name].T
        case "array", [dtype, shape, items]:
            return np.array(items, dtype).reshape(shape)
        case "scalar", array:
            return array[()]
        case "bytes", text:
            return bytes.fromhex(text)
        case "tuple", items:
            return tuple(items)
        case "dict", [keys, values]:
            return dict(zip(keys, values, strict=True))
        case "random", state:
            return generator(state)
        case "csr", [data, indices, indptr, shape]:
            matrix = scipy.sparse.csr_matrix((data, indices, indptr), shape)
            matrix.check_format(full_check=True)
            return matrix
    raise ValueError(f"it holds a value of the unknown type {tag!r}")


def _digest(content: str, tensors: dict[str, Any]) -> str:
    digest = hashlib.sha256(content.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode())
        digest.update(tensor.data)
    return digest.hexdigest()


def write(path: PathLike, kind: str, content: Any) -> None:
    """Write a model or a checkpoint, in place of any file that is there."""
    tensors: dict[str, Any] = {}
    text = json.dumps(encoded(content, tensors))
    path = Path(os.fsdecode(path))
    metadata = {"format": FORMAT, "version": str(VERSION), "kind": kind, "content": text}
    payload = safetensors.numpy.save(tensors, metadata | {"sha256": _digest(text, tensors)})
    try:
        files.replace(path, payload)
    except OSError as error:
        raise OSError(
            error.errno, f"{error.strerror}; the {kind} was not saved", str(path)
        ) from None


def check_version(version: int, source: str) -> None:
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, which is newer than this ann_accel's "
            f"{VERSION}. Upgrade ann_accel to read it."
        )


def read(path: PathLike, kind: str) -> Any:
    """Return the content of a model or a checkpoint, upgraded to the current version."""
    path = os.fsdecode(path)
    Path(path).open("rb").close()  # A missing or unreadable file gets the usual error.
    try:
        file: Any = safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is not an ann_accel {kind} file: {error}"
        ) from None
    with file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{path} is a safetensors file, but not an ann_accel {kind} file.")
        version = metadata.get("version", "")
        check_version(int(version) if version.isdecimal() else 0, path)
        if metadata.get("kind") != kind:
            raise ValueError(f"{path} holds a {metadata.get('kind')}, and not a {kind}.")
        try:
            tensors = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
            is_intact = metadata["sha256"] == _digest(metadata["content"], tensors)
            if not (is_intact and version in ("1", str(VERSION))):
                raise ValueError("its checksum does not match")
            content = _decoded(json.loads(metadata["content"]), tensors)
            return v1.UPGRADES[kind](content) if version == "1" else content
        except Exception as error:
            raise ValueError(f"{path} is damaged: {error}") from error
