"""`plan`: how a model can be served on given GPUs, from metadata alone."""
