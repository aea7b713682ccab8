"""Status codes and the exception class of each (`tf.errors`)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

OK = 0
CANCELLED = 1
UNKNOWN = 2
INVALID_ARGUMENT = 3
DEADLINE_EXCEEDED = 4
NOT_FOUND = 5
ALREADY_EXISTS = 6
PERMISSION_DENIED = 7
RESOURCE_EXHAUSTED = 8
FAILED_PRECONDITION = 9
ABORTED = 10
OUT_OF_RANGE = 11
UNIMPLEMENTED = 12
INTERNAL = 13
UNAVAILABLE = 14
DATA_LOSS = 15
UNAUTHENTICATED = 16


class InaccessibleTensorError(ValueError):
    """A traced tensor was used outside the graph that it belongs to."""


class OperatorNotAllowedInGraphError(TypeError):
    """Python asked for the value of a traced tensor, for example to branch on it."""


class OpError(Exception):
    """An operation failed. Each status code has its own subclass."""

    def __init__(
        self, node_def: Any, op: Any, message: str, error_code: int, payloads: Mapping[Any, Any] | None = None
    ) -> None:
        super().__init__()
        self._node_def = node_def
        self._op = op
        self._message = message
        self._error_code = error_code
        self._payloads = dict(payloads or {})

    @property
    def node_def(self) -> Any:
        """The failed node's definition, or None."""
        return self._node_def

    @property
    def op(self) -> Any:
        """The failed operation, or None."""
        return self._op

    @property
    def message(self) -> str:
        return self._message

    @property
    def error_code(self) -> int:
        return self._error_code

    @property
    def experimental_payloads(self) -> dict[Any, Any]:
        return self._payloads

    def __str__(self) -> str:
        return str(self._message)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take different arguments, so the state is restored without calling __init__.
        return _blank_error, (type(self),), self.__dict__


class _CodedError(OpError):
    """An error whose class fixes its status code."""

    _code: ClassVar[int]

    def __init__(
        self, node_def: Any, op: Any, message: str, payloads: Mapping[Any, Any] | None = None
    ) -> None:
        super().__init__(node_def, op, message, self._code, payloads)


def _blank_error(cls: type[OpError]) -> OpError:
    return cls.__new__(cls)


class CancelledError(_CodedError):
    """The operation was cancelled."""

    _code = CANCELLED


class UnknownError(_CodedError):
    """A failure that fits no other code."""

    _code = UNKNOWN


class InvalidArgumentError(_CodedError):
    """An argument is wrong, whatever state the system is in."""

    _code = INVALID_ARGUMENT


class DeadlineExceededError(_CodedError):
    """Time ran out before the operation finished."""

    _code = DEADLINE_EXCEEDED


class NotFoundError(_CodedError):
    """A file, op, device or other named thing does not exist."""

    _code = NOT_FOUND


class AlreadyExistsError(_CodedError):
    """The thing to be created exists already."""

    _code = ALREADY_EXISTS


class PermissionDeniedError(_CodedError):
    """The caller may not do this."""

    _code = PERMISSION_DENIED


class ResourceExhaustedError(_CodedError):
    """Memory, disk space or a quota ran out."""

    _code = RESOURCE_EXHAUSTED


class FailedPreconditionError(_CodedError):
    """The system is not in the state that the operation needs."""

    _code = FAILED_PRECONDITION


class AbortedError(_CodedError):
    """A concurrent action stopped the operation."""

    _code = ABORTED


class OutOfRangeError(_CodedError):
    """The operation went past the end of its input."""

    _code = OUT_OF_RANGE


class UnimplementedError(_CodedError):
    """The operation, or this use of it, is not supported."""

    _code = UNIMPLEMENTED


class InternalError(_CodedError):
    """One of the runtime's own invariants is broken."""

    _code = INTERNAL


class UnavailableError(_CodedError):
    """A service is unreachable for now."""

    _code = UNAVAILABLE


class DataLossError(_CodedError):
    """Data is corrupt or truncated."""

    _code = DATA_LOSS


class UnauthenticatedError(_CodedError):
    """The request lacks valid credentials."""

    _code = UNAUTHENTICATED


_CLASS_BY_CODE = {cls._code: cls for cls in _CodedError.__subclasses__()}


def exception_type_from_error_code(error_code: int) -> type[_CodedError]:
    """Returns the class for a status code. Raises KeyError for OK and for unknown codes."""
    return _CLASS_BY_CODE[error_code]


def error_code_from_exception_type(cls: type[BaseException]) -> int:
    """Returns the status code of an error class, or UNKNOWN if it has none."""
    return cls._code if issubclass(cls, _CodedError) else UNKNOWN
