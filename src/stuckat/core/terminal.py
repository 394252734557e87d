"""Make text from a user's file safe to print in a terminal."""


def printable(text: object) -> str:
    """Escape the characters of a file's text that a terminal would act on, such as ESC."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
