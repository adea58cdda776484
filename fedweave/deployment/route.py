"""Opens a device's connection to its server, for its SuperNode and for `deploy check` alike."""

import ssl

import httpx

from fedweave.core.proxies import is_http, proxy_for
from fedweave.errors import UsageError
from fedweave.store.device_folder import DeviceFolder

TIMEOUT_SECONDS = 30  # without a byte, as in Flower's own client


class Route:
    def __init__(self, folder: DeviceFolder) -> None:
        self.address, self._authority = folder.read_config().superlink, folder.authority
        try:
            url = proxy_for(self.address)
            if url and not is_http(url):
                raise UsageError(
                    f"The environment names a {url.partition(':')[0]} proxy for {self.address}, "
                    "and a device needs an HTTP one. Set https_proxy, or no_proxy for the server."
                )
            self._proxy = httpx.Proxy(url) if url else None
        except (ValueError, httpx.InvalidURL) as error:
            raise UsageError(f"{self.address} or its proxy is not an address: {error}") from error

    def __str__(self) -> str:
        """Name the server and the proxy, without the proxy's password."""
        through = f" (through the proxy {self._proxy.url.netloc.decode()})" if self._proxy else ""
        return self.address + through

    def connect(self) -> httpx.Client:
        try:
            trusting = ssl.create_default_context(cafile=self._authority)
        except OSError as error:
            raise UsageError(f"{self._authority} is missing, or is not a certificate.") from error
        return httpx.Client(
            verify=trusting, proxy=self._proxy, trust_env=False, timeout=TIMEOUT_SECONDS
        )
