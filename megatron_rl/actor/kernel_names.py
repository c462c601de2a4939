"""The attention kernels that have run in this process, for the driver's log.

A kernel is chosen deep inside a pass, by the device, the type and the pack's shape, so no config can tell which it is.
"""

_used: set[str] = set()


def note_kernel(name: str) -> None:
    _used.add(name)


def take_kernel_names() -> set[str]:
    """The names that have been noted since the last call."""
    names = _used.copy()
    _used.clear()
    return names
