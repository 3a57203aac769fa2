"""Checks what users pass in and converts it to arrays, copying only where that is necessary."""
