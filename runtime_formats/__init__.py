"""File formats, and the plan that lists an export's files. Nothing here knows a model."""
