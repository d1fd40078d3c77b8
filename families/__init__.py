"""One two-way declaration per Hugging Face family."""
