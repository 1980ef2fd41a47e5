"""Turn what obstore and boto3 raise into an ``OSError`` that says whether another try may help.

Their own messages can hold signed URLs and key ids, so only the status and the error code are passed on.
"""

import errno
import functools
import re

_STATUS = re.compile(r"(?:status |\()code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>|\(code: ([A-Za-z]\w*)\)")
"""The second forms are those of one key in a bulk delete: Azure gives a status, and S3 a code."""
_KEY_CODES = ("NoSuchKey", "BlobNotFound")
_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_BUSY_CODES = ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "IncompleteBody")
_EXPIRY_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed", "RequestExpired")
_CREDENTIAL_CODES = ("InvalidToken", "AccessDenied")


class Refused(OSError):
    """The store has refused a request, with an HTTP ``status`` and its own error ``code``. A retry would not help."""

    def __init__(self, number: int, why: str, url: str, status: int = 0, code: str = "") -> None:
        super().__init__(number, why, url)
        self.status = status
        self.code = code


class Transient(OSError):
    """Another try may work. The request may have been carried out all the same."""


class NoToken(Transient):
    """The credentials have expired, their service does not answer, or this machine has none."""


def translate(error: Exception, url: str) -> OSError:
    """Classify the failure of a request for ``url`` as ``FileNotFoundError``, ``Refused`` or ``Transient``."""
    # obstore reports every 404 as FileNotFoundError, that of a missing bucket too.
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return error
    text = str(error).split("\n\nDebug source")[0]
    kind = type(error).__name__
    status = int(match[1]) if (match := _STATUS.search(text)) else 0
    code = match[1] or match[2] if (match := _CODE.search(text)) else ""
    if isinstance(response := getattr(error, "response", None), dict):  # boto3's.
        status = response["ResponseMetadata"]["HTTPStatusCode"]
        code = response["Error"].get("Code", "")
    answer = f"HTTP {status} {code}".strip() if status else code
    refused = functools.partial(Refused, url=url, status=status, code=code)
    if code in _KEY_CODES:
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if code in _BUCKET_CODES:
        return refused(errno.ENXIO, f"the bucket does not exist ({answer})")
    if code == "AuthorizationHeaderMalformed" or status == 301 or "redirect without LOCATION" in text:
        return refused(errno.ENXIO, "the bucket is in another region (set AWS_REGION)")
    denied = f"access denied ({answer or 'no token'}); check the credentials and permissions"
    # obstore reports any error of a credential provider as "unauthenticated".
    if code in _EXPIRY_CODES or status == 401 or (kind == "UnauthenticatedError" and not answer):
        return NoToken(errno.EACCES, denied, url)
    if status == 403 or code in _CREDENTIAL_CODES or kind == "UnauthenticatedError":
        return refused(errno.EACCES, denied)
    if status in (408, 429) or (status >= 500 and status != 501) or code in _BUSY_CODES:
        return Transient(errno.EAGAIN, f"the store is busy or failing ({answer})", url)
    if kind == "AlreadyExistsError":
        return refused(errno.EEXIST, f"the store reports a conflict ({answer})")
    if status or code:
        return refused(errno.EIO, f"the store refused the request ({answer})")
    if kind in ("InvalidPathError", "ValueError"):
        return refused(errno.EINVAL, "an object cannot have that name")
    if "builder error" in text:
        return refused(errno.EINVAL, "the endpoint is not a valid https:// URL")
    if "token request" in text.lower():
        return NoToken(errno.EACCES, "no credentials are set, and the cloud's token service does not answer", url)
    if "timed out" in str(error).lower() or "TimedOut" in str(error) or "Timeout" in kind:
        return Transient(errno.ETIMEDOUT, "the store did not answer in time", url)
    return Transient(errno.EIO, "the connection to the store failed or was cut", url)
