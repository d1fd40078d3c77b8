"""weightcast."""
