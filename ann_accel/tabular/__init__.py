"""From a raw table to a network's inputs.

`schema` finds each column's kind by the rules in `columns`, and reads any later table the same way.
`features` turns those readings into a compact matrix, and lays out the fixed layer that expands it
batch by batch. `recipe` holds the sizes and rates, `folds` deals out the rows, `bagging` trains the
networks, and `relevance` weighs the columns.
"""
