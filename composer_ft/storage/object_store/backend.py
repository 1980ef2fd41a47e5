"""The ``Backend`` of a folder in S3, Google Cloud Storage or Azure Blob Storage."""

import contextlib
import errno
import functools
import io
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Backend, Result, Sink
from composer_ft.storage.object_store.client import SILENT_SECONDS, Client
from composer_ft.storage.object_store.config import Address
from composer_ft.storage.object_store.download import Download
from composer_ft.storage.object_store.errors import Refused, Transient, translate

_PROBES = "probes"
_CHANGE_EVENT = "composer_ft.change"
"""Raised through ``sys.audit`` before the bucket changes, so that a kill test can kill there."""


class ObjectStoreBackend(Backend):
    """The objects under a URL such as ``s3://bucket/folder``."""

    def __init__(self, url: str) -> None:
        self._address = Address(url)
        self._client = Client(self._address)
        self.location = self._address.url
        self._known_files: set[str] = set()
        """Names that are no folders, and so take one request to delete."""
        self._can_list_uploads = self._address.scheme == "s3"

    def names(self, folder: str = "") -> list[str]:
        key = self._address.key(folder)
        listing = self._client.call(folder, lambda: self._client.store().list_with_delimiter(key))
        start = f"{key}/" if key else ""

        def within(paths: list[str]) -> set[str]:
            # The marker that a console or a mount makes for the folder is listed too.
            return {path.removeprefix(start) for path in paths if path.startswith(start)}

        files = within([entry["path"] for entry in listing["objects"]])
        folders = within(listing["common_prefixes"])
        self._known_files.update(f"{folder}/{name}".lstrip("/") for name in files - folders)
        return sorted(files | folders)

    def exists(self, name: str) -> bool:
        try:
            # A GET whose body is left unread: the 404 of a HEAD does not say whether the key or the bucket is missing.
            with self._confirming_absence(name, quick=True):
                self._client.call(name, lambda: self._client.store(quick=True).get(self._address.key(name)), quick=True)
        except FileNotFoundError:
            return False
        return True

    def read(self, name: str) -> BinaryIO:
        with self._confirming_absence(name):
            return io.BufferedReader(Download(self._client, name))

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0) -> Iterator[Sink]:
        from composer_ft.storage.object_store.upload import Upload  # It imports numpy, which a listing can do without.

        sys.audit(_CHANGE_EVENT, name)
        upload = Upload(self._client, name, size)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            if upload.is_multipart:  # obstore does not abort when one of the last parts fails.
                with contextlib.suppress(OSError, CheckpointError):
                    self._abort_uploads(name, quick=True)
            raise

    def publish(self, name: str, content: bytes) -> None:
        may_be_ours = False  # A try whose answer was lost may have created the object.

        def request() -> None:
            nonlocal may_be_ours
            try:
                store = self._client.upload_store(len(content), retries_itself=False)
                store.put(self._address.key(name), content, mode="create")
                return
            except Exception as error:
                failure = translate(error, f"{self.location}/{name}")
            if not (isinstance(failure, Refused) and failure.errno == errno.EEXIST):
                may_be_ours = True
                raise failure
            # On S3 a 409 is a race that nobody may have won. On Azure it is the usual answer to a taken name.
            if failure.status == 409 and failure.code != "BlobAlreadyExists":
                raise Transient(errno.EAGAIN, failure.strerror, failure.filename)
            if may_be_ours:
                with contextlib.suppress(FileNotFoundError), self.read(name) as file:
                    if file.read() == content:
                        return
            raise FileExistsError(errno.EEXIST, "The object exists", failure.filename)

        sys.audit(_CHANGE_EVENT, name)
        self._client.call(name, request)
        self._known_files.add(name)

    def overwrite(self, name: str, content: bytes) -> None:
        key = self._address.key(name)
        self._client.call(name, lambda: self._client.store(quick=True).put(key, content), quick=True)

    def delete(self, name: str) -> None:
        sys.audit(_CHANGE_EVENT, name)
        key = self._address.key(name)
        below = []
        if name not in self._known_files:
            # First, so that no upload completes after the listing.
            self._abort_uploads(name)
            below = self._client.call(name, lambda: self._client.store().list(key).collect())
        keys = [entry["path"] for entry in below] or [key]
        # GCS and Azure end a bulk delete at the first key that is gone already.
        if not self._delete_keys(name, keys) and len(keys) > 1:
            for key in keys:
                self._delete_keys(name, [key])
        self._known_files.difference_update([known for known in self._known_files.copy() if _is_within(known, name)])

    def unfinished(self) -> list[str]:
        start = len(self._address.key("x")) - 1
        names = [upload["Key"][start:] for upload in self._uploads("")]
        return sorted({name.partition("/")[0] for name in names if "/" in name})

    def map(self, read: Callable[[Any], Result], names: Iterable[Any]) -> list[Result]:
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(read, names))

    def check_writable(self) -> None:
        """Write, list, read and delete a small object. Raise ``CheckpointError`` if the store cannot commit safely."""
        token = secrets.token_hex(8)
        name = f"{_PROBES}/{token}"
        self.publish(name, b"first")
        try:
            with contextlib.suppress(FileExistsError):
                self.publish(name, b"second")
            if token not in self.names(_PROBES):
                raise CheckpointError(f"{self.location} does not list a file just written. Use another store.")
            with self.read(name) as file:
                if file.read() != b"first":
                    raise CheckpointError(
                        f"{self.location} ignores create-only writes (If-None-Match), so two runs could overwrite "
                        "each other's checkpoints. Upgrade the store, or use another."
                    )
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(name)
            raise
        self.delete(name)

    @contextlib.contextmanager
    def _confirming_absence(self, name: str, quick: bool = False) -> Iterator[None]:
        """Take a 404 without a reason for a missing file only if a listing agrees, as it may be a gateway's."""
        try:
            yield
        except Refused as error:
            if error.status != 404 or error.code:
                raise
            key = self._address.key(name)
            folder = key.rpartition("/")[0]
            listing = self._client.call(name, lambda: self._client.store(quick).list_with_delimiter(folder), quick)
            if any(entry["path"] == key for entry in listing["objects"]):
                raise
            raise FileNotFoundError(errno.ENOENT, "No such object", error.filename) from None

    def _delete_keys(self, name: str, keys: list[str]) -> bool:
        """Delete objects in bulk. Return False if one of them was missing."""
        try:
            self._client.call(name, lambda: self._client.store().delete(keys))
        except FileNotFoundError:
            return False
        except Refused as error:
            if error.status != 404 or error.errno == errno.ENXIO:
                raise
            return False
        return True

    @functools.cached_property
    def _boto(self) -> Any:
        """A client of boto3's, for unfinished uploads, which obstore cannot list."""
        self._client.store()  # Reports what is wrong with the settings.
        return self._address.boto_client(SILENT_SECONDS)

    def _uploads(self, name: str, quick: bool = False) -> list[dict[str, Any]]:
        key = self._address.key(name)

        def request() -> list[dict[str, Any]]:
            pages = self._boto.get_paginator("list_multipart_uploads").paginate(Bucket=self._address.bucket, Prefix=key)
            return [entry for page in pages for entry in page.get("Uploads", []) if _is_within(entry["Key"], key)]

        try:
            return self._client.call(name, request, quick) if self._can_list_uploads else []
        except Refused as error:
            if error.errno == errno.ENXIO:
                raise
            self._can_list_uploads = False
            return []

    def _abort_uploads(self, name: str, quick: bool = False) -> None:
        for upload in self._uploads(name, quick):
            which = {"Bucket": self._address.bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            # It has ended meanwhile, or the permission is missing. Neither harms a checkpoint.
            with contextlib.suppress(Refused):
                self._client.call(name, functools.partial(self._boto.abort_multipart_upload, **which), quick)


def _is_within(name: str, folder: str) -> bool:
    return not folder or name == folder or name.startswith(f"{folder}/")
