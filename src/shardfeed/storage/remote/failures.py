"""Why a request failed: from obstore's errors, which are only text, to a status and a remedy."""

import re
from typing import NamedTuple

from shardfeed._errors import DataError

CHANGED = 412
UNTRUSTED = 526
ODD_KEY = -1  # a listing holds a key that obstore cannot represent, such as one with "//"

EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_TEMPORARY = (*EXPIRED, "RequestTimeout", "SlowDown")  # S3's codes, with a status of 4xx

_REQUEST = re.compile(r".*Error performing [A-Z]+ \w+://\S+ in [^-]* - ", re.DOTALL)
_NAMES = re.compile(r'\w+://\S+|path: ".*"')
_REMEDIES = {
    200: "Serve the files from a server that does, or download them.",
    301: "Set the bucket's region, in storage_options or AWS_REGION.",
    400: "Check the region and the credentials, which may have expired.",
    401: "Check the credentials.",
    403: "Check that the credentials are right and current, and allow this.",
    404: "Check the bucket's name and the endpoint.",
    UNTRUSTED: "Give its authority as root_certificate, in client_options of storage_options.",
    ODD_KEY: "Rename such keys. For S3, it is enough to install boto3.",
}
_OTHERWISE = (
    "Check the endpoint, the credentials and the network, or allow a longer retry_timeout with "
    "retry_config in storage_options. A public bucket needs skip_signature=True there."
)


class FailedRequest(NamedTuple):
    """Why a request failed, in words that are safe to show."""

    status: int  # of HTTP; 0 where no whole answer came
    reason: str
    temporary: bool  # whether the same request may yet succeed
    code: str = ""  # S3's name for the error
    remedy: str = ""  # where the status alone would give the wrong one
    pause: float = 0  # seconds for which the server has asked to be left alone

    def error(self, action: str, attempts: int) -> DataError:
        tries = f", {attempts} times" if attempts > 1 else ""
        remedy = self.remedy or _REMEDIES.get(self.status, _OTHERWISE)
        return DataError(f"Cannot {action}: {self.reason}{tries}. {remedy}")


def answered(status: int, phrase: str = "", code: str = "") -> FailedRequest:
    """The failure that a server's error status stands for."""
    reason = f"the server answered {status} {phrase}".strip() + (f" ({code})" if code else "")
    return FailedRequest(
        status, reason, status >= 500 or status in (408, 429) or code in _TEMPORARY, code
    )


def classify(error: Exception) -> FailedRequest:
    """The URL and the key are cut out first, so that no file's name can pass for a cause."""
    if type(error).__name__ == "InvalidPathError":
        return FailedRequest(
            ODD_KEY, 'it holds a key with "//", "/./" or a control character', False
        )
    summary, _, details = str(error).partition("\n\nDebug source")
    summary = _NAMES.sub("", _REQUEST.sub("", summary, count=1))
    details = _NAMES.sub("", details)
    if found := re.search(r"status code: (\d{3}) ?([A-Za-z ]*)", summary):
        code = re.search(r"<Code>(\w+)</Code>", summary)
        return answered(int(found[1]), found[2], code[1] if code else "")
    if "TimedOut" in details or "timed out" in summary + details:
        return FailedRequest(0, "the request timed out", True)
    if "InvalidCertificate" in details:
        return FailedRequest(UNTRUSTED, "the server's certificate is not trusted", False)
    if "Redirect" in details:
        return FailedRequest(301, "the server sent the request elsewhere", False)
    if "Range request not supported" in summary or "NotPartial" in details:
        return FailedRequest(200, "the server does not serve byte ranges", False)
    cause = re.search(r'message: "([^"]+)"', details)
    reason = summary.partition("\n")[0] + (f" ({cause[1]})" if cause else "")
    mistake = isinstance(error, ValueError | TypeError) or "builder error" in summary
    return FailedRequest(0, reason, not mistake)
