"""From a URL, `storage_options` and the environment to the arguments of an obstore store."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardfeed._checks import integer, one_of
from shardfeed._errors import ConfigError
from shardfeed.storage.remote.urls import Origin

# A slow link is no fault, so it is silence that times out, not the whole request.
_CLIENT_DEFAULTS = {"read_timeout": "30s", "timeout": "10min"}
_ENVIRONMENT = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}


@dataclass(frozen=True)
class Retries:
    """obstore's `retry_config`. We retry, not obstore, so that one bound covers every fault."""

    count: int
    first_wait: float
    longest_wait: float
    base: float
    total: float

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Retries":
        config = _section(options, "retry_config", ["max_retries", "backoff", "retry_timeout"])
        backoff = _section(config, "backoff", ["init_backoff", "max_backoff", "base"])
        return cls(
            integer("max_retries", config.get("max_retries", 10), low=0),
            _number(backoff, "init_backoff", 0.2),
            _number(backoff, "max_backoff", 15),
            _number(backoff, "base", 2),
            _number(config, "retry_timeout", 180),
        )


def environment(origin: Origin) -> dict[str, str]:
    """The variables that obstore reads for this kind of store."""
    prefix = _ENVIRONMENT.get(origin.kind)
    names = [name for name in os.environ if prefix and name.startswith(prefix)]
    return {name: os.environ[name] for name in names}


def store_arguments(origin: Origin, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `from_url`."""
    client = {**_CLIENT_DEFAULTS, **_section(options, "client_options")}
    arguments: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": 0}}
    if origin.kind == "http":  # it takes no more, and the rest may be for a list's other URLs
        client.setdefault("allow_http", origin.url.startswith("http://"))
        if origin.user or origin.password:
            login = base64.b64encode(f"{origin.user}:{origin.password}".encode()).decode()
            headers = client.get("default_headers", {})
            client["default_headers"] = {**headers, "Authorization": f"Basic {login}"}
        return arguments

    config = {**_section(options, "config"), **options}
    for name in ("config", "client_options", "retry_config"):
        config.pop(name, None)
    arguments["credential_provider"] = config.pop("credential_provider", None)
    if origin.user:
        config.update(access_key_id=origin.user, secret_access_key=origin.password)
    if origin.query:
        config["sas_key"] = origin.query
    # Whoever names an http:// endpoint means it.
    settings = {**environment(origin), **config}
    if any(_is_plain_endpoint(name, value) for name, value in settings.items()):
        client.setdefault("allow_http", True)
    return {**arguments, "config": config}


def _is_plain_endpoint(name: object, value: object) -> bool:
    about = str(name).lower()
    return ("endpoint" in about or "base_url" in about) and str(value).startswith("http://")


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
