"""The lazy tensor, the operations on it, and their kernels. Nothing here knows a model."""
