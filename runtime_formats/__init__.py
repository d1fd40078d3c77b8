"""Bytes: containers, storage, the plan and the streaming writer. Nothing here knows a model family."""
