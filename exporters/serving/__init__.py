"""The engines that run an export, and which scheme and kind of model each of them loads."""
