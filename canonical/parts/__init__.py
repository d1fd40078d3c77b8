"""The parts that a model is made of. Each lists its own tensors, faults and features."""
