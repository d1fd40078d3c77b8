"""Consumers of exports that share no code with weightcast."""
