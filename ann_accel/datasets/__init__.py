"""From a call's X, y and sample weights to the rows that a network trains on or predicts for.

    reading      `reader` is the one reader of X, with `columns` for its names and `chunking` for
                 data on disk; `sequence_reader` extends it; `encoders` encodes y
    datasets     `loading.load_dataset` returns one of `dataset` (in memory) or `streaming`
    row order    `sampler` and `split`; `windows` for a dataset that is streamed
    statistics   `preprocessor`, from `training_rows` and `running_statistics`

Rows travel as `examples.Examples`.
"""
