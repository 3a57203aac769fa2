"""Model files and checkpoints: `storage` is the format, and `v1` reads what version 1 saved."""
