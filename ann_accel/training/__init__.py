"""Drives the steps of `core` on a backend: the epoch loop, L-BFGS and prediction."""
