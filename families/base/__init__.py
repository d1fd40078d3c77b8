"""What a family is, and how one is found."""
