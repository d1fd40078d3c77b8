"""What every layer uses: errors, limits, and typed access to config files."""
