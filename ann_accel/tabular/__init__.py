"""Converts a raw table to a network's inputs, and trains an ensemble of networks on them.

`table_reader` is the way in. `targets` takes the targets out of a table. `schema_builder` infers
each column's type, using `numbers`, `times`, `invalid_values` and `categories`, and records it in a
`schema`, by which `parser` reads later tables. `columns` splits a time into its calendar parts.

`features` encodes a parsed table. `recipe` holds the default hyperparameters, `folds` assigns rows
to folds, `bagging` trains the networks, and `relevance` weights the columns.
"""
