"""Where files lie: on a disk, on the Hugging Face hub, or in S3."""
