"""The containers in which trainers save. Each gives lazy tensors by name, and knows no model."""
