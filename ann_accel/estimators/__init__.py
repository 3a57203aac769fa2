"""scikit-learn's interface: each estimator turns its parameters into the trainer's values.

    the estimators   `classifier`, `regressor` and `recurrent` share `network_estimator` and its
                     `parameters`; `tabular`; `perceptron`; all of them extend `base`
    their results    `attributes` names what a fit has learned, and `sharing` publishes it
    their services   `saving`, `multilayer` (conversion), `progress` and `sklearn_compat`

Pickles name the modules of the public classes, so those classes cannot move.
"""
