"""scikit-learn's interface, as a thin layer over `training`."""
