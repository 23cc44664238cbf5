"""From a URL, `storage_options` and the environment to the arguments of an obstore store."""

import base64
import importlib.util
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardfeed._checks import one_of, optional_integer
from shardfeed._errors import ConfigError
from shardfeed.storage.remote import hub
from shardfeed.storage.remote.boto import ProfileCredentials
from shardfeed.storage.remote.urls import Origin

# A slow link is no fault, so it is silence that times out, not the whole request.
_CLIENT_DEFAULTS = {"read_timeout": "30s", "timeout": "10min"}
_ENVIRONMENT = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "hf": "HF_"}

# These match a setting's name in lower case, without a prefix such as "aws_".
_PREFIX = re.compile("^(aws_|google_|azure_storage_|azure_)")
_CREDENTIAL = re.compile(
    "access_key_id|secret_access_key|(session_|bearer_|sas_)?token|skip_signature|role_arn"
    "|role_session_name|web_identity_token_file|container_(credentials|authorization)_.*"
    "|service_account.*|application_credentials|(account|access|master|sas)_key|credential_type"
    "|client_(id|secret)|federated_token_file|use_azure_cli|fabric_session_token"
)
_ENDPOINT = re.compile("endpoint(_url(_s3)?)?|base_url")
_OF_THE_CLIENT = re.compile(
    "proxy_(url|ca_certificate|excludes)|allow_(http|invalid_certificates)|user_agent|http[12]_.*"
    "|(connect_|read_|pool_idle_)?timeout|pool_max_idle_per_host|randomize_addresses"
)

_environment_lock = threading.Lock()
os.register_at_fork(
    before=_environment_lock.acquire,
    after_in_parent=_environment_lock.release,
    after_in_child=_environment_lock.release,
)


@dataclass(frozen=True)
class Retries:
    """obstore's `retry_config`. We retry, not obstore, so that one bound covers every fault."""

    count: int | None  # None for as many as `total` has time for
    first_wait: float
    longest_wait: float
    base: float
    total: float
    is_default: bool  # whether neither bound was given

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Retries":
        config = _section(options, "retry_config", ["max_retries", "backoff", "retry_timeout"])
        backoff = _section(config, "backoff", ["init_backoff", "max_backoff", "base"])
        return cls(
            optional_integer("max_retries", config.get("max_retries"), low=0),
            _number(backoff, "init_backoff", 0.2),
            _number(backoff, "max_backoff", 15),
            _number(backoff, "base", 2),
            _number(config, "retry_timeout", 180),
            not config.keys() & {"max_retries", "retry_timeout"},
        )


def environment(origin: Origin) -> dict[str, str]:
    """The variables that obstore reads for this kind of store."""
    prefix = _ENVIRONMENT.get(origin.kind)
    names = [name for name in os.environ if prefix and name.startswith(prefix)]
    return {name: os.environ[name] for name in names}


def with_profile(origin: Origin, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with what an AWS profile gives: a provider of ours, and any endpoint."""
    options = dict(options)
    if origin.kind != "s3":
        return options
    profile, provider = options.pop("profile", None), options.get("credential_provider")
    given = {**_section(options, "config"), **options}
    if profile and provider:
        raise ConfigError("storage_options has a profile and a credential_provider. Keep one.")
    has_login = origin.user or any(_is_login(_plain(name), given[name]) for name in given)
    if profile or (not provider and not has_login and _environment_names_a_profile()):
        provider = ProfileCredentials.named(profile or "")
    elif type(provider).__name__ == "Boto3CredentialProvider":
        provider = ProfileCredentials.replacing(provider)
    else:
        return options
    options["credential_provider"] = provider
    has_endpoint = any(_is(_ENDPOINT, name) for name in (*given, *environment(origin)))
    if not has_endpoint and (endpoint := provider.endpoint()):
        options["endpoint"] = endpoint
    return options


def _environment_names_a_profile() -> bool:
    """As in AWS's own tools, keys in the environment come before the profile's."""
    needs_none = "AWS_ACCESS_KEY_ID" in os.environ and not importlib.util.find_spec("boto3")
    return bool(os.environ.get("AWS_PROFILE")) and not needs_none


class StoreSettings:
    """How to make the obstore store of an origin.

    Options that give credentials replace all those of the environment, and likewise for the
    endpoint. The rest of the environment still applies.
    """

    def __init__(self, origin: Origin, options: Mapping[str, Any]) -> None:
        self._server, self._query = origin.url, ""
        self._hidden: list[str] = []
        self._client = dict(_section(options, "client_options"))
        self.merged: dict[str, Any] = {}  # all that applies to a bucket, by plain names
        self.arguments: dict[str, Any] = {}  # for `from_url`
        if origin.kind in ("http", "hf"):  # the other options may be for a list's other URLs
            self._for_web(origin, options)
        else:
            self._for_bucket(origin, options)
        self.arguments["client_options"] = _CLIENT_DEFAULTS | self._client

    def url(self, path: str = "") -> str:
        return f"{self._server}/{path}{self._query}" if path or self._query else self._server

    @contextmanager
    def overridden_variables_hidden(self) -> Iterator[None]:
        """obstore reads the environment as it makes a store, and no argument can unset a value.

        `os.environ` stays as it is, so Python code on other threads sees no change.
        """
        with _environment_lock:
            for name in self._hidden:
                os.unsetenv(name)
            try:
                yield
            finally:
                for name in os.environ.keys() & self._hidden:
                    os.putenv(name, os.environ[name])

    def _for_web(self, origin: Origin, options: Mapping[str, Any]) -> None:
        headers = dict(self._client.get("default_headers", {}))
        self._query = f"?{origin.query}" if origin.query else ""
        if origin.kind == "hf":
            self._server = hub.endpoint()
        elif origin.user or origin.password:
            login = base64.b64encode(f"{origin.user}:{origin.password}".encode()).decode()
            headers["Authorization"] = f"Basic {login}"
        self._client["default_headers"] = headers
        self._client.setdefault("allow_http", self._server.startswith("http://"))

    def _for_bucket(self, origin: Origin, options: Mapping[str, Any]) -> None:
        config = {**_section(options, "config"), **options}
        for name in ("config", "client_options", "retry_config"):
            config.pop(name, None)
        provider = config.pop("credential_provider", None)
        if origin.user or origin.query:  # the URL's own credentials come first
            provider = None
            config = {name: config[name] for name in config if not _is(_CREDENTIAL, name)}
            login = {"access_key_id": origin.user, "secret_access_key": origin.password}
            config |= login if origin.user else {"sas_key": origin.query}
        self.arguments |= {"config": config, "credential_provider": provider}

        given = {_plain(name): value for name, value in config.items()}
        keys = {name for name, value in given.items() if _is_login(name, value)}
        if origin.kind == "s3":
            _refuse_part_of_a_login(keys)
        has_endpoint = any(_is(_ENDPOINT, name) for name in given)
        for name, value in environment(origin).items():
            if ((keys or provider) and _is(_CREDENTIAL, name)) or (
                has_endpoint and _is(_ENDPOINT, name)
            ):
                self._hidden.append(name)
            elif _is(_OF_THE_CLIENT, name):  # obstore drops these once it is given client_options
                self._client.setdefault(_plain(name), value)
            else:
                self.merged[_plain(name)] = value
        self.merged |= {**getattr(provider, "config", {}), **given, **self._client}
        # Whoever names an http:// endpoint means it.
        endpoints = [str(value) for name, value in self.merged.items() if _is(_ENDPOINT, name)]
        if any(endpoint.startswith("http://") for endpoint in endpoints):
            self._client.setdefault("allow_http", True)


def _is_login(name: str, value: object) -> bool:
    """Whether an option is a credential by itself. A role or a client's id only goes with one."""
    is_set = bool(value) and str(value).lower() not in ("0", "false", "no", "off")
    companions = ("role_arn", "role_session_name", "client_id", "credential_type")
    return is_set and _is(_CREDENTIAL, name) and name not in companions


def _refuse_part_of_a_login(keys: set[str]) -> None:
    pair = {"access_key_id", "secret_access_key"}
    if keys & {*pair, "token", "session_token"} and not keys >= pair:
        raise ConfigError(
            f"storage_options gives {' and '.join(sorted(keys))} without "
            f"{' and '.join(sorted(pair - keys))}. Its credentials replace those of the "
            "environment as a whole, so give all of them in one place."
        )


def _plain(name: object) -> str:
    return _PREFIX.sub("", str(name).lower())


def _is(kind: re.Pattern[str], name: object) -> bool:
    return kind.fullmatch(_plain(name)) is not None


def _section(
    options: Mapping[str, Any], name: str, keys: list[str] | None = None
) -> Mapping[str, Any]:
    section = options.get(name) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"In storage_options, {name} must be a dict.")
    for key in section if keys else ():
        one_of(f"key of {name}", key, keys or ())
    return section


def _number(section: Mapping[str, Any], name: str, default: float) -> float:
    value = section.get(name, default)
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(number, int | float) or not number >= 0:
        raise ConfigError(f"{name} must be a number or a timedelta, not negative; got {value!r}.")
    return number
