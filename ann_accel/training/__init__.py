"""Trains networks and predicts with them. Nothing here knows of an estimator.

the way in   `fit.train`, `ensemble.train_many`, `perceptron.train_perceptron`, `predictor`
their values `config` says what to do, `state` holds what is learned, and `context` says where
the solvers  `trainer` (minibatches) and `perceptron` share the loop in `epochs`; `lbfgs`
an epoch     `stepping` takes the `batches`, with `weighting` and `pacing`; then `validation`,
             the rules in `stopping`, the `callbacks` and the `checkpoint`
execution    `executor` decides where and how a job runs, by `cost_model` and `step_sizes`
MPI          `distributed`
"""
