"""Requests to S3, on the client of s3fs."""

from typing import Any

from fastpipe.stores.transports import (
    CONNECTIONS,
    Refusal,
    Reply,
    Transport,
    Wanted,
    read_reply,
)


class S3Transport(Transport):
    """s3fs's `cat_file` asks for the size first, and takes a missing bucket for a missing key."""

    def get(self, path: str, wanted: Wanted) -> Reply | None:
        try:
            reply: Reply = self._run(self._get, path, wanted)
        except OSError as error:
            code, refusal = _explain(error)
            if refusal is None:
                raise
            if refusal.status == 404 and code != "NoSuchBucket":
                return None
            if refusal.status == 416:  # the value ends before that
                return Reply(memoryview(b""))
            raise refusal from None
        return reply

    def list(self, path: str) -> list[str]:
        try:
            return super().list(path)
        except OSError as error:
            raise _explain(error)[1] or error from None

    def _make(self, **defaults: Any) -> Any:
        config = {
            "max_pool_connections": CONNECTIONS,  # botocore's default is 10
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
            "retries": {"total_max_attempts": 1},  # three layers of retries would multiply
            **(self.options.get("config_kwargs") or {}),
        }
        system = super()._make(config_kwargs=config)
        system.retries = 1
        return system

    async def _get(self, path: str, wanted: Wanted) -> Reply:
        system = self.file_system
        bucket, key, _ = system.split_path(path)
        options = {"Bucket": bucket, "Key": key, **system.req_kw, **wanted.headers()}
        reply = await system._call_s3("get_object", **options)
        try:
            about = reply["ResponseMetadata"]
            return await read_reply(
                about["HTTPStatusCode"], about["HTTPHeaders"], reply["Body"].read, wanted
            )
        finally:
            reply["Body"].close()


def _explain(error: OSError) -> tuple[str, Refusal | None]:
    """S3's code, and the answer that s3fs turned into `error`. Its text may quote a key."""
    answer = getattr(error.__cause__, "response", None)
    if not isinstance(answer, dict):
        return "", None
    code = str(answer.get("Error", {}).get("Code"))
    status = 408 if code == "RequestTimeout" else answer["ResponseMetadata"]["HTTPStatusCode"]
    return code, Refusal(status, code)
