"""The files of `torch.save`, without torch."""
