"""The errors that ops raise, one class per status code."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.core.errors import (
        ABORTED,
        ALREADY_EXISTS,
        CANCELLED,
        DATA_LOSS,
        DEADLINE_EXCEEDED,
        FAILED_PRECONDITION,
        INTERNAL,
        INVALID_ARGUMENT,
        NOT_FOUND,
        OK,
        OUT_OF_RANGE,
        PERMISSION_DENIED,
        RESOURCE_EXHAUSTED,
        UNAUTHENTICATED,
        UNAVAILABLE,
        UNIMPLEMENTED,
        UNKNOWN,
        AbortedError,
        AlreadyExistsError,
        CancelledError,
        DataLossError,
        DeadlineExceededError,
        FailedPreconditionError,
        InaccessibleTensorError,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        OperatorNotAllowedInGraphError,
        OpError,
        OutOfRangeError,
        PermissionDeniedError,
        ResourceExhaustedError,
        UnauthenticatedError,
        UnavailableError,
        UnimplementedError,
        UnknownError,
    )
else:
    export_lazily(globals())
