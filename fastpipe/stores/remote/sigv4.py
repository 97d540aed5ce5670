"""AWS Signature Version 4, for a GET from S3 with no query.

botocore's signer derives the day's key and parses the URL anew for each request, which costs about
as much as sending it. A test holds the two equal.
"""

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_EMPTY_BODY = hashlib.sha256().hexdigest()


def signed(path: str, headers: Mapping[str, str], region: str, credentials: Any) -> dict[str, str]:
    """`headers` with their signature. Their names are in lower case, and "host" is one of them."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {**headers, "x-amz-date": now, "x-amz-content-sha256": _EMPTY_BODY}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))
    lines, listed = "".join(f"{name}:{headers[name]}\n" for name in names), ";".join(names)
    request = hashlib.sha256(f"GET\n{path}\n\n{lines}\n{listed}\n{_EMPTY_BODY}".encode())
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request.hexdigest()}"
    signature = hmac.new(_key(credentials.secret_key, scope), text.encode(), "sha256").hexdigest()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={listed}, Signature={signature}"
    )
    return headers


@lru_cache(16)
def _key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
