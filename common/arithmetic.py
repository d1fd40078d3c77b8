"""Integer arithmetic that the standard library has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up: how many groups of `divisor` it takes to hold `dividend` things."""
    return -(-dividend // divisor)
