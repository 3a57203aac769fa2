"""Turns what users pass in into checked arrays, without copying what is usable as it is."""
