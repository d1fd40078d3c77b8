"""Where checkpoints are read from and exports are written to."""
