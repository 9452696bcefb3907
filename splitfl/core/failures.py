"""Tells a store's or the hub's refusal, which only the user can mend, from an outage, which passes."""

_PASSING_STATUSES = (408, 425, 429)
# S3 sends this with the status 400.
_PASSING_CODES = ("RequestTimeout",)
# By name, so that no client library is imported.
_PERMANENT_TYPES = (
    "NoCredentialsError",
    "PartialCredentialsError",
    "OfflineModeIsEnabled",
    # paramiko's, for SFTP, and ftplib's.
    "AuthenticationException",
    "BadAuthenticationType",
    "BadHostKeyException",
    "PasswordRequiredException",
    "error_perm",
)
_ABSENT_STATUSES = (404, 410)


def is_permanent(error: BaseException) -> bool:
    """Its first cause decides, since clients report a server that is down as a file that is not found."""
    if status := _first_status(error):
        return 400 <= status < 500 and status not in _PASSING_STATUSES
    first = _causes(error)[-1]
    if isinstance(error, FileNotFoundError) and isinstance(first, StopIteration):  # FTP's listing lacks the name.
        return True
    wrong_path = FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError
    return isinstance(first, wrong_path) or type(first).__name__ in _PERMANENT_TYPES


def is_absent(error: BaseException) -> bool:
    """The store has answered, and has no such file."""
    is_hidden = _first_status(error) not in (None, *_ABSENT_STATUSES)
    return isinstance(error, FileNotFoundError) and is_permanent(error) and not is_hidden


def _causes(error: BaseException) -> list[BaseException]:
    """From the error itself back to its first cause."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _first_status(error: BaseException) -> int | None:
    return next(filter(None, map(_http_status, reversed(_causes(error)))), None)


def _http_status(error: BaseException) -> int | None:
    """botocore, httpx and aiohttp each keep it in another place."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        is_passing = response.get("Error", {}).get("Code") in _PASSING_CODES
        return 408 if is_passing else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None
