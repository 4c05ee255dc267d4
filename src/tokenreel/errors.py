"""Every error that tokenreel raises on purpose. Each message names the cause and the fix."""


class TokenreelError(Exception):
    """The base of all tokenreel errors. They keep their type across gRPC."""


class UsageError(TokenreelError, ValueError):
    """An argument, setting or recipe is wrong, or the object was used in a way it cannot be."""


class NotFoundError(TokenreelError):
    """A dataset, source, split, input or build does not exist."""


class MismatchError(TokenreelError):
    """What was asked for disagrees with what exists: a checkpoint, a dataset, another rank."""


class DataError(TokenreelError):
    """A file of a dataset is missing or damaged."""


class InputError(TokenreelError):
    """An input file or a record in it cannot be read."""


class BuildError(TokenreelError):
    """A build failed, was cancelled, or cannot fit on its disk."""


class AccessError(TokenreelError):
    """A service refused the caller's token, or a path that its operator has not allowed."""


class UnavailableError(TokenreelError):
    """A server, a rank or storage cannot be reached, or the rows asked for are not built yet."""


class Busy(UnavailableError):
    """The process has no room for more just now. This is no answer, so a client asks again."""


class Outage(UnavailableError):
    """A disk or a bucket does not answer just now. This is no answer either."""


ERRORS = {kind.__name__: kind for kind in TokenreelError.__subclasses__()}


def require(condition: object, message: str) -> None:
    """Raise a `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)
