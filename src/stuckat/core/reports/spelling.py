"""Spelling numbers for people."""


def percent(share: float | None, digits: int = 1) -> str:
    """Spell a share so that a rare event never reads as 0%, nor a near certain one as 100%."""
    if share is None:
        return "-"
    if 0 < share < 0.001:
        return f"{100 * share:.2g}%"
    return f"{min(share, 1 - 0.01 / 10**digits) if share < 1 else share:.{digits}%}"
