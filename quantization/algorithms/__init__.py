"""Ways to choose the scales and codes of a matrix on a grid."""
