"""Turns a failed request to a bucket or a web server into a cause and a remedy.

Servers repeat keys and signatures in their answers, so only the HTTP status and the provider's
error code are passed on.
"""

from __future__ import annotations

from tpose.core.errors import TposeError
from tpose.core.options import THREADS
from tpose.core.symptoms import Symptom, answer_in

# S3's codes for temporary credentials that have expired.
EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
STALLED = "RequestTimeout"  # S3's code, with status 400, for an upload that paused for too long


class RequestError(TposeError):
    """A request that failed."""

    status: int | None = None  # HTTP's, if the server answered
    code: str | None = None  # the provider's own word for the failure, such as NoSuchBucket

    @property
    def is_forbidden(self) -> bool:
        """Whether the user lacks a right. A bad signature has status 403 too."""
        return self.status == 403 and self.code in (None, "AccessDenied")


def explained(error: Exception, request: str, scheme: str) -> RequestError:
    """Turn a library's exception into ours. `request` completes the words "cannot ..."."""
    (answer, code), kind = answer_in(error), type(error).__name__
    cause = f"{code} ({answer})" if code and answer else code or answer or kind
    provider, is_bucket = "GOOGLE" if scheme == "gs" else "AWS", scheme in ("s3", "gs")
    remedy = "Check the address, the region, the endpoint and the network, then run again."
    if code == STALLED:
        remedy = (
            f"Check the network, or make fewer requests at once with {THREADS(1, short=True)}, "
            "then run again."
        )
    elif code == "RequestTimeTooSkewed":
        remedy = "Set this machine's clock right, then run again."
    elif code in EXPIRED and is_bucket:
        remedy = "Renew your credentials, then run again."
    elif Symptom.NO_ACCESS.shown_by(kind + cause):
        public = f"for a public bucket, set {provider}_SKIP_SIGNATURE=true"
        for_web = "Check the address, and any signature in it."
        remedy = f"Check your credentials; {public}." if is_bucket else for_web
    elif not (code or answer) and Symptom.TIMED_OUT.shown_by(error) and is_bucket:
        cause = "it timed out"
        remedy = f"Check the network; if it is slow, set {provider}_TIMEOUT=10m."
    elif not (code or answer) and Symptom.NO_ANSWER.shown_by(error):
        cause = "no answer"
    failure = RequestError(f"cannot {request}: {cause}.", remedy)
    failure.status, failure.code = int(answer[:3]) if answer else None, code
    return failure
