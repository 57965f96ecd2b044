"""The exceptions, one per `ErrorKind` of the Rust library, and the warning category."""


class RrmajWarning(UserWarning):
    """The call continues, but its result may not be the intended one."""


class RrmajError(Exception):
    """The base class of the package's exceptions. The message gives the cause and a hint."""

    parameters: tuple[str, ...] = ()
    """The keywords that the message names."""


class InvalidArgumentError(RrmajError, ValueError):
    """An argument is out of range, or conflicts with another argument."""


class ProtocolError(InvalidArgumentError):
    """A token-level protocol used its `TrajectoryBuilder` incorrectly, or awaited something else."""


class InvalidDataError(RrmajError, ValueError):
    """A model, dataset, template, run directory or server response is malformed."""


class NotFoundError(RrmajError, FileNotFoundError):
    """A file, model or dataset does not exist, or is not cached in offline mode."""


class PermissionDeniedError(RrmajError, PermissionError):
    """The file system or the Hub denied access."""


class UnsupportedError(RrmajError):
    """The input is valid, but this build, device, model or server cannot run it."""


class ConflictError(RrmajError):
    """A run directory is locked or contains a different run, or a callback called its own `Lab`."""


class InsufficientMemoryError(RrmajError, MemoryError):
    """The weights or the KV cache do not fit in memory."""


class IoError(RrmajError, OSError):
    """Reading or writing a local file failed."""


class NetworkError(RrmajError, ConnectionError):
    """The Hub or a server is unreachable. The same call may succeed later."""


class DeviceError(RrmajError, RuntimeError):
    """A compute device failed."""


class InternalError(RrmajError, RuntimeError):
    """An internal operation failed although its input was valid."""
