"""Reads the arguments of a fit into a dataset, which is streamed if it is too large to hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ann_accel.data import memory
from ann_accel.data.batch_streams import BatchStream
from ann_accel.data.labels import find_classes
from ann_accel.data.matrices import is_missing
from ann_accel.data.sources import as_row_major
from ann_accel.data.targets import check_weights
from ann_accel.datasets.columns import Data
from ann_accel.datasets.dataset import ArrayDataset, Dataset
from ann_accel.datasets.encoders import ClassEncoder, Encoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.reader import Reader
from ann_accel.datasets.split import Rows
from ann_accel.datasets.streaming import StreamingDataset, median_share, merged_labels
from ann_accel.datasets.windows import window_rows
from ann_accel.process_group import SINGLE_PROCESS, ProcessGroup

NO_VALIDATION: Data = (None, None, None)


class LoadOptions(NamedTuple):
    batch_size: int | None = None  # None: training needs all the rows at once
    is_hashed: bool = False  # whether a checkpoint will identify the data by its bytes
    may_be_empty: bool = False  # whether missing="drop" may leave no row
    group: ProcessGroup = SINGLE_PROCESS  # whose ranks each have their own rows


@contextmanager
def in_validation_set(validation: Data) -> Iterator[None]:
    """Refuse half a validation set, and make errors say which data they are about."""
    if validation[0] is None or validation[1] is None:
        raise ValueError("A validation set needs both X_val and y_val.")
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the validation set: {error}") from error


def is_given(validation: Data) -> bool:
    return not (validation[0] is validation[1] is validation[2] is None)


def load_dataset(
    data: Data,
    reader: Reader,
    encoder: Encoder,
    options: LoadOptions,
    validation: Data = NO_VALIDATION,
) -> Dataset:
    """Check and encode every row. On a first fit, the reader and the encoder learn from them."""
    data = reader.columns.select(data)
    dataset, remark = _read(data, reader, encoder, options)
    if isinstance(data[0], BatchStream):  # The dataset has its own copy by now.
        data[0].discard()
    dataset.feature_names = reader.columns.names
    if reader.missing == "drop":
        counts = options.group.all_gather((dataset.n_dropped, dataset.n_rows))
        dataset.n_dropped, kept = np.sum(counts, axis=0).tolist()
        if dropped := dataset.n_dropped:
            text = f'missing="drop" left out {dropped} of {dropped + kept} rows as incomplete'
            dataset.warnings = [UserWarning(f"{text}{remark}.")]
    if not (dataset.n_rows or options.may_be_empty):
        raise ValueError(f'Every row lacks a value{remark}. Use missing="mean".')
    if dataset.n_rows and is_given(validation):
        dataset.validation = _validation_set(validation, reader, dataset, options)
    may_stream_later = reader.backend.may_move and isinstance(data[0], np.ndarray)
    if may_stream_later and isinstance(dataset, ArrayDataset):
        dataset.stream_to = lambda gpu: load_dataset(
            data, replace(reader, backend=gpu), encoder, options, validation
        )
    return dataset


def _read(
    data: Data, reader: Reader, encoder: Encoder, options: LoadOptions
) -> tuple[Dataset, str]:
    """Return the dataset, and words on what missing="drop" has cost besides rows."""
    source, budget = reader.source(data)
    if source is None:
        return _read_into_memory(data, reader, encoder, options.group)
    if source.n_rows * source.row_bytes > budget // 2:
        if options.batch_size and options.group.size == 1 and reader.can_stream:
            batch_size = min(options.batch_size, source.n_rows)
            if window_rows(source.row_bytes + 32, 1, budget) >= batch_size:
                return StreamingDataset(source, budget, reader, encoder, options.is_hashed), ""
        if reader.missing == "drop":
            raise ValueError(
                'missing="drop" would copy more than max_memory here, since this fit cannot '
                'stream. Use "mean" or "median", or raise max_memory.'
            )
    chunk = source.whole(budget, not options.is_hashed)
    with chunk.locating_errors():
        return _read_into_memory((chunk, chunk.y, chunk.weight), reader, encoder, options.group)


def _read_into_memory(
    data: Data, reader: Reader, encoder: Encoder, group: ProcessGroup
) -> tuple[Dataset, str]:
    examples, kept = reader.examples(data)
    n_given, remark = examples.n_rows, ""
    if kept is not None and len(kept) < n_given:
        remark = _cost_of_dropping(examples, kept, reader, encoder)
        examples = examples.subset(kept)
    is_shard, strata = group.size > 1, None
    if examples.n_rows:
        labels = None
        if is_shard and isinstance(encoder, ClassEncoder):  # A shard may lack a class.
            labels = merged_labels(group.all_gather(find_classes(examples.y)))
        y = encoder.fit_encode(examples.y, labels)
        examples = Examples(as_row_major(examples.X, reader.max_memory), y, *examples[2:])
        if isinstance(encoder, ClassEncoder):
            strata = None if encoder.is_multilabel or is_shard or examples.stepwise else y[:, 0]
    elif is_shard:
        raise ValueError(f"Every row of this shard lacks a value{remark}.")
    dataset = ArrayDataset(examples, encoder, strata)
    dataset.n_dropped = n_given - dataset.n_rows
    if is_shard:
        budget = memory.budget(reader.max_memory) // group.size
        dataset.median_share = median_share(examples.X.shape, budget)
    return dataset, remark


def _cost_of_dropping(given: Examples, kept: Rows, reader: Reader, encoder: Encoder) -> str:
    if not len(kept) and isinstance(given.X, np.ndarray):
        empty = np.isnan(given.X).all(axis=0)
        if empty.any():
            names, number = reader.columns.names, int(empty.argmax())
            return f", as column {number if names is None else names[number]!r} has none"
    if len(kept) and isinstance(encoder, ClassEncoder) and given.y.ndim == 1:
        labels = (given.y[~is_missing(given.y)], given.y[given.target_rows(kept)])
        before, after = (set(find_classes(y).tolist()) for y in labels)
        if lost := sorted(before - after):
            return f", among them every row of the classes {lost}"
    return ""


def _validation_set(data: Data, reader: Reader, dataset: Dataset, options: LoadOptions) -> Examples:
    with in_validation_set(data):
        with reader.whole(data, keeps_integers=not options.is_hashed) as data:
            examples, kept = reader.examples(data, is_validation=True)
            if kept is not None and len(kept) < examples.n_rows:
                examples = examples.subset(kept)
            y = dataset.encoder.encode(examples.y)
        width = dataset.examples.y.shape[1]
        if y.shape[1] != width:
            raise ValueError(f"y_val has {y.shape[1]} columns, and y has {width}.")
        if options.group.size == 1:
            check_weights(examples.weight)
    return examples._replace(y=y)
