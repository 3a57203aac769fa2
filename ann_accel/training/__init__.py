"""Trains networks and predicts with them. Nothing here knows of an estimator.

the way in   `fit.train`, `ensemble.train_many`, `perceptron.train_perceptron`, `predictor`
their values `config` says what to do, `state` holds what is learned, and `context` says where
the solvers  take a `problem`: `trainer` (minibatches) and `per_sample` (the perceptron) share the
             loop in `epochs`, and `lbfgs` uses the full `gradient`
an epoch     `stepping` takes the `batches`, with `weighting` and `pacing`; then `validation`, the
             rules in `stopping`, the `callbacks` and the `checkpoint`
afterwards   `convergence` says what to warn of
execution    `executor` decides where and how a job runs, by `cost_model`, `step_sizes` and the
             `usage` so far; `distributed` has MPI
"""
