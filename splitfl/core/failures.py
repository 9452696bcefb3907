"""Tells a store's or the hub's refusal, which only the user can mend, from an outage, which passes."""

_PASSING_STATUSES = (408, 425, 429)
# S3 sends this with the status 400.
_PASSING_CODES = ("RequestTimeout",)
# By name, so that no client library is imported.
_PERMANENT_TYPES = ("NoCredentialsError", "PartialCredentialsError", "OfflineModeIsEnabled")


def is_permanent(error: BaseException) -> bool:
    """Its first cause decides, since clients report a server that is down as a file that is not found."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    for link in reversed(chain):
        if status := _http_status(link):
            return 400 <= status < 500 and status not in _PASSING_STATUSES
    first = chain[-1]
    wrong_path = FileNotFoundError | PermissionError | NotADirectoryError | IsADirectoryError
    return isinstance(first, wrong_path) or type(first).__name__ in _PERMANENT_TYPES


def _http_status(error: BaseException) -> int | None:
    """botocore, httpx and aiohttp each keep it in another place."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        is_passing = response.get("Error", {}).get("Code") in _PASSING_CODES
        return 408 if is_passing else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None
