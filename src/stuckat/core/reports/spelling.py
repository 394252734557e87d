"""Writing numbers for people, in the terminal and in the HTML reports."""


def percent(share: float | None, digits: int = 1) -> str:
    """Write a share as a percentage, but never a rare event as 0% or a near certain one as 100%.

    Args:
        share: A number from 0 to 1, or None for a figure that is unknown, which gives "-".
        digits: How many digits follow the decimal point.
    """
    if share is None:
        return "-"
    if 0 < share < 0.001:
        return f"{100 * share:.2g}%"
    if share < 1:
        share = min(share, 1 - 0.01 / 10**digits)
    return f"{share:.{digits}%}"
