"""The bytes of codes and scales, in both directions. Nothing here rounds."""
