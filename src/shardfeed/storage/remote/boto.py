"""What obstore cannot do on S3 and boto3 can: AWS profiles, and keys such as `data//0.bin`."""

import functools
import os
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace
from typing import Any

from shardfeed._errors import ConfigError
from shardfeed.storage.remote.failures import FailedRequest, answered

_ASK_AGAIN_AFTER = timedelta(seconds=10)  # boto3 renews keys minutes before they expire
_FIXED = "explicit"  # boto3's name for keys that were passed to it
# For each way in which boto3 gets credentials from a profile, the setting that asks for it.
_SETTINGS = {
    "shared-credentials-file": "aws_access_key_id",
    "config-file": "aws_access_key_id",
    "custom-process": "credential_process",
    "sso": "sso_account_id",
    "assume-role": "role_arn",
    "assume-role-with-web-identity": "role_arn",
}


class ProfileCredentials:
    """An obstore credential provider that follows boto3's renewals, and that can be pickled.

    obstore's own provider claims that any keys last for 30 minutes, and holds a lock.
    """

    refresh_threshold = timedelta(0)

    def __init__(self, profile: str, config: dict[str, str], credentials: Any) -> None:
        self.config = config  # obstore reads the region here
        self._profile = profile  # "" for boto3's default
        self._credentials = credentials
        self._method = credentials.method if credentials else None
        self._name = secrets.token_hex(8)

    @classmethod
    def named(cls, profile: str) -> "ProfileCredentials":
        session = _session(profile)
        config = {"region": session.region_name} if session.region_name else {}
        return cls(profile, config, session.get_credentials())

    @classmethod
    def replacing(cls, provider: Any) -> "ProfileCredentials":
        """The equal of a `Boto3CredentialProvider`, which does not say what its profile is.

        It is the only profile that has these keys or gets them this way, or else the default one.
        """
        from botocore.session import Session

        setting = _SETTINGS.get(provider.credentials.method)
        profiles = Session().full_config["profiles"]
        fitting = [name for name in profiles if setting in profiles[name]]
        if setting == "aws_access_key_id":
            key = provider.credentials.access_key
            fitting = [name for name in fitting if profiles[name][setting] == key]
        return cls(fitting[0] if len(fitting) == 1 else "", provider.config, provider.credentials)

    def endpoint(self) -> str | None:
        """The profile's own server for S3, if it names one."""
        if self._method == _FIXED:
            return None
        from botocore.config import Config

        client = functools.partial(_session(self._profile).client, "s3")
        own = client().meta.endpoint_url
        usual = client(config=Config(ignore_configured_endpoint_urls=True)).meta.endpoint_url
        return None if own == usual else str(own)

    def __repr__(self) -> str:
        return f"ProfileCredentials({self._name})"  # equal across pickles, and free of secrets

    def __getstate__(self) -> dict[str, Any]:
        if not hasattr(self._credentials, "refresh_needed"):  # plain keys
            return vars(self)
        return vars(self) | {"_credentials": None}

    def __call__(self) -> dict[str, Any]:
        keys = self.current().get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + _ASK_AGAIN_AFTER,
        }

    def current(self) -> Any:
        credentials = self._credentials
        if credentials is None:
            credentials = _session(self._profile).get_credentials()
            if credentials.method != self._method:
                raise self._not_repeatable()
            self._credentials = credentials
        return credentials

    def expired(self) -> None:
        """Read plain keys again, as a login tool may have rewritten their file."""
        plain = not hasattr(self._credentials, "refresh_needed")
        if plain and self._method != _FIXED:
            self._credentials = None

    def _not_repeatable(self) -> ConfigError:
        return ConfigError(
            f"Another process cannot renew these boto3 credentials ({self._method}). Name an AWS "
            'profile instead, as in storage_options={"profile": "training"}.'
        )


def _session(profile: str) -> Any:
    """A session that has credentials."""
    try:
        import boto3
        from botocore.exceptions import BotoCoreError
    except ImportError as error:
        raise ConfigError("AWS profiles need boto3. Run: pip install boto3") from error
    try:
        session = boto3.Session(profile_name=profile or None)
        if session.get_credentials():
            return session
        problem = "it has no credentials"
    except BotoCoreError as error:
        problem = str(error).rstrip(".")
    name = profile or os.environ.get("AWS_PROFILE", "default")
    raise ConfigError(
        f"Cannot use the AWS profile {name!r}: {problem}. Check ~/.aws, or run aws sso login."
    )


class BotoBucket:
    """Lists and reads a bucket's keys exactly as they are spelled."""

    def __init__(self, bucket: str, settings: Mapping[str, Any], provider: Any) -> None:
        """`settings` has obstore's names, in lower case and with no prefix."""
        import botocore.session
        from botocore.config import Config
        from botocore.credentials import CredentialResolver, Credentials

        unsigned = str(settings.get("skip_signature")).lower() in ("1", "true", "on", "yes")
        keys = provider() if provider else settings
        session = botocore.session.Session()
        if keys.get("access_key_id"):
            token = keys.get("token") or keys.get("session_token")
            fixed = Credentials(keys["access_key_id"], keys["secret_access_key"], token)
            renewed = isinstance(provider, ProfileCredentials)
            source = SimpleNamespace(
                METHOD="given", load=provider.current if renewed else lambda: fixed
            )
            session.register_component("credential_provider", CredentialResolver([source]))
        endpoints = map(settings.get, ("endpoint_url_s3", "endpoint", "endpoint_url"))
        proxy = settings.get("proxy_url")
        self._bucket = bucket
        self._client = session.create_client(
            "s3",
            settings.get("region") or settings.get("default_region") or "us-east-1",
            endpoint_url=next(filter(None, endpoints), None),
            config=Config(
                signature_version=botocore.UNSIGNED if unsigned else "s3v4",
                retries={"total_max_attempts": 3},
                proxies={"http": proxy, "https": proxy} if proxy else None,
                max_pool_connections=64,
            ),
        )

    def walk(self, prefix: str) -> Iterator[tuple[str, tuple[int, str] | None]]:
        """Each key in a folder with its size and ETag, and each folder in it with None.

        As on a disk, `data//` and `data/./` are taken for parts of the folder `data/`.
        """
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
            for one in page.get("Contents", ()):
                if one["Key"] != prefix:  # the object that marks a folder
                    yield one["Key"], (one["Size"], one["ETag"].strip('"'))
            for folder in (one["Prefix"] for one in page.get("CommonPrefixes", ())):
                if folder[len(prefix) :] in ("/", "./"):
                    yield from self.walk(folder)
                else:
                    yield folder[:-1], None

    def get(self, key: str, etag: str, start: int, stop: int) -> Iterator[bytes] | None:
        """The pieces of a range, or None if the object is no longer the one with this ETag."""
        span = f"bytes={start}-{stop - 1}"
        answer = self._client.get_object(Bucket=self._bucket, Key=key, Range=span)
        return answer["Body"].iter_chunks(1 << 18) if answer["ETag"].strip('"') == etag else None


def boto_failure(error: Exception) -> FailedRequest | None:
    """What an error means, if it is one of boto3's."""
    if not type(error).__module__.startswith(("botocore", "urllib3")):
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "Error" in response:
        return answered(
            response["ResponseMetadata"]["HTTPStatusCode"], "", response["Error"]["Code"]
        )
    return FailedRequest(0, f"the request failed ({type(error).__name__})", True)
