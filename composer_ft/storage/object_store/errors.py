"""Turn what obstore and boto3 raise into an ``OSError`` that says whether another try may help.

Their own messages can hold signed URLs and key ids, so only the status and the error code are passed on.
"""

import errno
import re

_STATUS = re.compile(r"(?:status |\()code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>|\(code: ([A-Za-z]\w*)\)")
"""The second forms are those of one key in a bulk delete: Azure gives a status, and S3 a code."""
_KEY_CODES = ("NoSuchKey", "BlobNotFound")
_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_BUSY_CODES = ("RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "IncompleteBody")
_CREDENTIAL_CODES = ("ExpiredToken", "InvalidToken", "AccessDenied")
_REGION = "the bucket is in another region (set AWS_REGION)"


class Refused(OSError):
    """The store's final answer."""

    status = 0
    code = ""


class Transient(OSError):
    """Another try may work. The request may have been carried out all the same."""


class NoToken(Transient):
    """The service that hands out credentials does not answer, or this machine has none."""


def translate(error: Exception, url: str) -> OSError:
    # obstore reports every 404 as FileNotFoundError, that of a missing bucket too.
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return error
    text, kind = str(error).split("\n\nDebug source")[0], type(error).__name__
    status = int(match[1]) if (match := _STATUS.search(text)) else 0
    code = match[1] or match[2] if (match := _CODE.search(text)) else ""
    if isinstance(response := getattr(error, "response", None), dict):  # boto3's.
        status, code = response["ResponseMetadata"]["HTTPStatusCode"], response["Error"].get("Code", "")
    answer = f"HTTP {status} {code}".strip() if status else code

    def refused(number: int, why: str) -> Refused:
        result = Refused(number, why, url)
        result.status, result.code = status, code
        return result

    if code in _KEY_CODES:
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if code in _BUCKET_CODES:
        return refused(errno.ENXIO, f"the bucket does not exist ({answer})")
    if code == "AuthorizationHeaderMalformed" or status == 301 or "redirect without LOCATION" in text:
        return refused(errno.ENXIO, _REGION)
    if status in (401, 403) or code in _CREDENTIAL_CODES or kind == "UnauthenticatedError":
        return refused(errno.EACCES, f"access denied ({answer or 'no token'}); check the credentials and permissions")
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
