"""Running a plan: cutting it into pieces, scheduling them, and publishing the result."""
