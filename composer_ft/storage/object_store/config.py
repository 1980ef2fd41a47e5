"""Find a bucket's endpoint and credentials where each cloud's own tools look for them."""

import errno
import functools
import importlib
import importlib.util
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from composer_ft.errors import CheckpointError

_CLOUDS = {
    "s3": ("S3Store", "s3", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")),
    "gs": ("GCSStore", "gcs", ("GOOGLE_BASE_URL",)),
    "az": ("AzureStore", "azure", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")),
}
"""By URL scheme: obstore's class, the pip extra that installs it, and the variables that may give an endpoint."""


class Address:
    """A folder in a bucket, and the settings for reaching it."""

    def __init__(self, url: str) -> None:
        # Not urllib's parser: %, ? and # are text here, as they are to `aws s3`.
        self.scheme, _, rest = url.partition("://")
        self.bucket, _, self.prefix = rest.rstrip("/").partition("/")
        self._store_class, self._extra, self._endpoint_variables = _CLOUDS[self.scheme]
        if not re.fullmatch(r"[\w.-]+", self.bucket, re.ASCII):  # Not quoted, as it might be key:secret@bucket.
            raise CheckpointError(f"The URL has no valid bucket name. Write it as {self.scheme}://bucket/folder.")
        self.url = url.rstrip("/")
        if self.prefix and ({"", ".", ".."} & set(self.prefix.split("/")) or re.search(r"[\0-\x1f\x7f]", self.prefix)):
            raise CheckpointError(f"Take the '//', '.', '..' or control character out of the folder in {self.url!r}.")
        self._require("obstore")

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}".strip("/")

    def store(self, timeouts: dict[str, float], retry: dict[str, Any]) -> Any:
        """Make a client of obstore's for the whole bucket. It reads the remaining environment variables itself."""
        options: dict[str, Any] = {name: timedelta(seconds=seconds) for name, seconds in timeouts.items()}
        try:
            settings = self._aws if self.scheme == "s3" else {}
            endpoint = settings.get("endpoint") or _first_set(*self._endpoint_variables) or ""
            if endpoint.startswith("http://"):
                options["allow_http"] = True
            elif self.scheme == "s3" and (bundle := _first_set("AWS_CA_BUNDLE")):
                options["root_certificate"] = Path(bundle).expanduser().read_bytes()
            if endpoint and not re.fullmatch(r"https?://[^\s/]+\S*", endpoint):
                raise ValueError("the endpoint must be an http:// or https:// URL")
            make = getattr(importlib.import_module("obstore.store"), self._store_class)
            return make(self.bucket, client_options=options, retry_config=retry, **settings)
        except Exception as error:
            why = str(error).partition("\n")[0]
            # Never a FileNotFoundError, which would pass for a missing checkpoint.
            raise PermissionError(errno.EACCES, f"cannot set up the client: {why}", self.url) from None

    def boto_client(self, timeout: float) -> Any:
        self._require("boto3")
        from botocore.config import Config

        config = Config(connect_timeout=timeout, read_timeout=timeout, retries={"total_max_attempts": 1})
        where = {"endpoint_url": self._aws.get("endpoint"), "region_name": self._aws.get("region")}
        return importlib.import_module("boto3").Session().client("s3", config=config, **where)

    @functools.cached_property
    def _aws(self) -> dict[str, Any]:
        """The region, endpoint and credentials for S3, as arguments of obstore's class."""
        settings: dict[str, Any] = {}
        region = _first_set("AWS_REGION", "AWS_DEFAULT_REGION")
        endpoint = _first_set(*self._endpoint_variables)
        has_keys = _first_set("AWS_ACCESS_KEY_ID") and _first_set("AWS_SECRET_ACCESS_KEY")
        has_config = Path(os.path.expanduser(_first_set("AWS_CONFIG_FILE") or "~/.aws/config")).exists()  # noqa: PTH111
        # boto3 is slow to import, but it alone knows profiles, and it soon tells when there are no credentials.
        if not has_keys or (has_config and not (region and endpoint)):
            self._require("boto3")
            import botocore.session

            session = botocore.session.Session()
            profile = session.get_scoped_config()
            region = region or profile.get("region")
            endpoint = endpoint or profile.get("endpoint_url")
            if not has_keys:
                from obstore.auth.boto3 import Boto3CredentialProvider

                if session.get_credentials() is None:
                    raise ValueError("no credentials; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
                # boto3 may hand out a token that has only ten minutes left.
                settings["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
        return settings | {name: value for name, value in {"region": region, "endpoint": endpoint}.items() if value}

    def _require(self, module: str) -> None:
        if importlib.util.find_spec(module) is None:
            raise CheckpointError(f'{self.url} needs {module}: pip install "composer-ft[{self._extra}]"')


def _first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
