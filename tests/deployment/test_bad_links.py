"""Real SuperNodes behind a slow proxy, and behind a load balancer that ends TLS."""

import pytest

from fedweave.cli.main import main
from tests.deployment.test_deployment import (
    CLASSES,
    ON_SITE,
    SCRIPTED,
    follow_script,
    order,
    same_models,
    wait_until_held,
)
from tests.support.kit import site_with_data
from tests.support.processes import PATIENCE, started, wait_until
from tests.support.runs import metrics, run
from tests.support.sites import in_simulation
from tests.support.slow_link import Balancer, Proxy

pytestmark = [pytest.mark.deployment, pytest.mark.slow, pytest.mark.exhaustive]

HOST = "server.test"  # which only the proxy knows
WORDS = (*ON_SITE, f"strategy.client={SCRIPTED}", "clients=3", CLASSES, "rounds=2", "eval.every=2")
LATE = "no reply by the deadline"


@pytest.fixture
def site(tmp_path):
    """Device 0 is behind the proxy, 1 behind the balancer, and 2 on the server's machine."""
    with site_with_data(tmp_path, HOST) as site:
        port = site.kit.server.settings().port
        with Proxy(port, mbit=8) as site.proxy, Balancer(site.kit.server, 40_000) as site.balancer:
            site.env |= {"https_proxy": f"http://{site.proxy.address}", "no_proxy": ""}
            site.configure(1, f"{HOST}:{port}", site.balancer.address)
            site.configure(2, HOST, "127.0.0.1")
            follow_script(site, range(3))
            site.start_server()
            for client in range(3):
                site.start_device(client)
            yield site


def test_a_fleet_trains_through_proxies_and_waits_for_no_link_past_the_deadline(
    site, capsys, monkeypatch
):
    def check(client):
        capsys.readouterr()
        code = main(["deploy", "check", str(site.kit.device_folder(client).path)])
        return code, capsys.readouterr().out

    proxy, balancer = site.proxy, site.balancer
    for name in ("https_proxy", "no_proxy"):
        monkeypatch.setenv(name, site.env[name])
    code, said = check(0)
    assert code == 0
    assert f"(through the proxy {proxy.address}) is trusted" in said
    code, said = check(1)
    assert code == 0
    assert "but a proxy refuses 131 kB as too large" in said

    # An upload is cut in its middle, and the others go in pieces that fit.
    held = order(site, 0, "hold-2")
    with started("run", *WORDS, "quorum=1", "out=whole", env=site.env) as launcher:
        wait_until_held(held)
        proxy.up.mbit, before = 0.4, proxy.up.bytes
        held.unlink()
        wait_until(lambda: proxy.up.bytes > before + 50_000)
        proxy.cut()
        proxy.up.mbit = 8
        assert launcher.wait(PATIENCE) == 0
    assert not any("failures" in record for record in metrics("whole"))
    local = run("local", "strategy=fedapa", "rounds=2", base=in_simulation(site.sites))
    assert same_models(site, local)
    assert "A proxy refused" in site.log(1)
    assert proxy.asked == {f"CONNECT {site.kit.server.settings().address}"}

    # The 170 kB of device 0 would take 34 s, and nothing of that size passes from device 1.
    proxy.up.mbit, balancer.largest_body = 0.04, 6000
    code, said = check(1)
    assert code == 1
    assert "refuses a body of 8 kB as too large (HTTP 413)" in said
    held = order(site, 2, "hold-2")
    words = *WORDS, "quorum=0.3", "deadline=15", "out=late"
    with started("run", *words, env=site.env) as launcher:
        wait_until_held(held)
        launcher.terminate()
        launcher.wait(PATIENCE)
    (first,) = metrics("late")
    assert first["failures"].keys() == {"0", "1"}
    assert first["failures"]["0"] == LATE
    assert "refuses a body of 8 kB as too large" in first["failures"]["1"]
    site.wait_for(2, "The ClientApp worked for a run that has ended")
    wait_until(lambda: "has dropped it" in site.log(0) or "not in `RUNNING`" in site.log(0))
