"""Container registries: their addresses, credentials and protocol, and an image as a folder to read."""
