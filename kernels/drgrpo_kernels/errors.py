"""The one error that this package raises for its callers to explain."""


class KernelError(RuntimeError):
    """A kernel cannot be built, loaded or trusted here."""
