"""Decides which calls go through the proxy that the environment names.

Calls to this machine never do, since a site's proxy cannot reach it.
"""

import ipaddress
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

THIS_MACHINE = "localhost,127.0.0.1,::1"
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def proxy_for(address: str) -> str | None:
    """Return the URL of the proxy for HTTPS calls to HOST:PORT, if they have one."""
    if _is_this_machine(urlsplit(f"//{address}").hostname or "") or proxy_bypass(address):
        return None
    proxies = getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    return proxy and _as_url(proxy)


def is_http(proxy: str) -> bool:
    return _as_url(proxy).lower().startswith(("http://", "https://"))


@contextmanager
def ignoring_proxies() -> Iterator[None]:
    """Keep the HTTP clients that Flower makes in this block from reading the proxy variables."""
    with patch.dict(os.environ, no_proxy="*"):
        yield


def direct_to_this_machine(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for Flower's programs, which call each other on loopback.

    Other calls keep their proxy, unless it speaks SOCKS: no client of Flower's starts under that.
    """
    kept = {
        name: value
        for name, value in environment.items()
        if name.lower() not in PROXY_VARIABLES or is_http(value)
    }
    exempt = environment.get("no_proxy", environment.get("NO_PROXY", ""))
    if exempt != "*" and not exempt.endswith(THIS_MACHINE):
        exempt = f"{exempt},{THIS_MACHINE}".lstrip(",")
    return kept | {"no_proxy": exempt, "NO_PROXY": exempt}


def _as_url(proxy: str) -> str:
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
