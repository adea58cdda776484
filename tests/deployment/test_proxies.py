"""Which calls obey the proxy variables. No test here opens a connection."""

import os

import httpx
import pytest

from fedweave.core.proxies import proxy_for
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.deployment.route import Route
from fedweave.engines.programs import flower_environment
from fedweave.errors import UsageError

PROXY, SOCKS = "http://127.0.0.1:3128", "socks5://127.0.0.1:1080"


@pytest.fixture
def set_only(monkeypatch):
    def set_only(variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_only


@pytest.mark.parametrize(
    ("address", "variables", "proxy"),
    [
        ("server.test:8443", {"https_proxy": PROXY, "all_proxy": SOCKS}, PROXY),
        ("server.test:8443", {"ALL_PROXY": "127.0.0.1:3128"}, PROXY),
        ("server.test:8443", {"http_proxy": PROXY}, None),
        ("server.test:8443", {"HTTPS_PROXY": PROXY, "no_proxy": "other,.test"}, None),
        ("127.0.0.1:8443", {"https_proxy": PROXY}, None),
        ("localhost:8443", {"https_proxy": PROXY}, None),
        ("[::1]:8443", {"all_proxy": SOCKS}, None),
    ],
)
def test_a_device_obeys_the_variables_unless_its_server_is_here(
    set_only, address, variables, proxy
):
    set_only(variables)
    assert proxy_for(address) == proxy


def test_a_route_hides_the_password_and_refuses_socks(set_only, tmp_path):
    kit = Kit.create(tmp_path / "kit", ServerSettings.of("server.test:8443", "site", None), 1)
    set_only({"https_proxy": "http://me:secret@127.0.0.1:3128"})
    route = Route(kit.device_folder(0))
    assert str(route) == "server.test:8443 (through the proxy 127.0.0.1:3128)"
    set_only({"all_proxy": SOCKS})
    with pytest.raises(UsageError, match=r"socks5 proxy for server\.test:8443"):
        Route(kit.device_folder(0))


def test_flowers_programs_call_each_other_directly_and_others_through_the_proxy(set_only):
    given = {"https_proxy": PROXY, "http_proxy": PROXY, "all_proxy": SOCKS, "NO_PROXY": "in.test"}
    variables = flower_environment(flower_environment(given))
    set_only({name: value for name, value in variables.items() if "proxy" in name.lower()})
    with httpx.Client() as client:
        direct = {
            host
            for host in ("127.0.0.1", "localhost", "in.test", "out.test")
            if client._transport_for_url(httpx.URL(f"https://{host}:1")) is client._transport
        }
    assert direct == {"127.0.0.1", "localhost", "in.test"}
