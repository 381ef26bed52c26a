"""The compiler's one exception."""


class CompileError(Exception):
    """A kernel does not compile. The message is the log."""
