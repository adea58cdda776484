"""A kit's own scripts: a real SuperLink and three SuperNodes, with TLS and node authentication."""

import json
import re
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import fedweave
from fedweave.cli.main import main
from tests.support import processes
from tests.support.fleet import records_of
from tests.support.kit import CLIENT_APP, SUPERNODE, Site, site_with_data
from tests.support.processes import (
    PATIENCE,
    copy_project,
    flwr_run,
    living,
    started,
    wait_until,
)
from tests.support.runs import SMALL, metrics, run, summary
from tests.support.sites import RECIPE, SHAPE, in_simulation

pytestmark = [pytest.mark.deployment, pytest.mark.slow]

SCRIPTED = "tests.support.faulty.Scripted"


@pytest.fixture
def site(tmp_path):
    with site_with_data(tmp_path) as site:
        yield site


CLASSES = "dataset.classes=[five,four,one,three,two,zero]"
ON_SITE = ("engine=flower", "engine.connection=site", "strategy=fedapa", *SHAPE, *RECIPE)


def slow_start(log):
    """Whatever imports torch under these takes 45 s for it, and writes a line into `log`."""
    return {"SLOW_TORCH_LOG": str(Path(log).absolute())}


def follow_script(site, clients):
    for client in clients:
        site.configure(client, 'allow = ""', f'allow = "{SCRIPTED}"')


def order(site, client, what):
    (file := site.kit.device_folder(client).path / what).touch()
    return file


def wait_until_held(*orders):
    wait_until(lambda: all(file.with_suffix(".reached").exists() for file in orders), pause=0.1)


def same_models(site, local):
    models = (f"models/client-{client}.safetensors" for client in range(3))
    return all(
        site.file_on(client, model).read_bytes() == (local / model).read_bytes()
        for client, model in enumerate(models)
    )


@pytest.mark.exhaustive
def test_slow_starts_a_killed_supernode_and_a_killed_superlink_leave_the_local_engines_bits(site):
    """At a quorum of all, nothing may be lost, so the end must be that of an unbroken run."""
    follow_script(site, range(3))
    second, third = order(site, 1, "hold-2"), order(site, 0, "hold-3")
    site.start_server()
    for client in range(3):
        site.start_device(client, **(slow_start("on device") if client == 2 else {}))
    words = [*ON_SITE, f"strategy.client={SCRIPTED}", "clients=3", CLASSES, "quorum=1", "rounds=3"]
    with started("run", *words, "eval.every=3", "out=run", env=site.env) as launcher:
        wait_until_held(second)
        (slow,) = site.processes(2, CLIENT_APP)
        assert Path("on device").read_text().split() == [str(slow.pid)]
        family = site.kill_program(1, SUPERNODE)
        wait_until(lambda: not living(family))
        second.unlink()
        wait_until_held(third)
        assert site.log(1).count("The SuperNode ended") == 1  # so it was not turned away
        family = site.kill_program("server", "flower-superlink")
        assert launcher.wait(PATIENCE) == 1
    assert re.search("Round 2: 2 of 3 answered.* it (dropped out|is offline)", warnings_of("run"))
    assert site.scripts["server"].wait(PATIENCE) == 1
    wait_until(lambda: not living(family))
    third.unlink()
    site.start_server(**slow_start("imports"))
    with started("resume", "run", env=site.env) as launcher:
        assert launcher.wait(PATIENCE) == 0, Path("process.log").read_text()
    assert len(Path("imports").read_text().split()) == 1
    assert (summary("run")["status"], summary("run")["rounds"]) == ("finished", 3)
    local = run(
        "local", "strategy=fedapa", "rounds=3", "eval.every=3", base=in_simulation(site.sites)
    )
    real, expected = records_of("run"), records_of(local)
    # Round 2 went to all three devices twice, and came back from five.
    expected[1]["bytes_down"] *= 2
    expected[1]["bytes_up"] = expected[1]["bytes_up"] * 5 // 3
    assert real == expected
    assert Path("run/mixing.npy").read_bytes() == (local / "mixing.npy").read_bytes()
    assert same_models(site, local)


def test_a_run_goes_on_while_devices_lie_come_go_and_misbehave(site, capsys):
    def status():
        capsys.readouterr()
        assert main(["deploy", "status", str(site.kit.path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    site.add_device(7)
    site.configure(7, "partition-id = 7", "partition-id = 3")
    site.configure(2, '# name = "north"', 'name = "north"')
    follow_script(site, [0, 1, 2, 7])
    second, fourth = order(site, 0, "hold-2"), order(site, 2, "hold-4")
    order(site, 1, "bloat-5"), order(site, 0, "leak-7"), order(site, 1, "die-8")
    site.start_server()
    for client in (0, 1, 2, 7):
        site.start_device(client)
    words = [*SHAPE, *RECIPE, "strategy=fedapa", f"strategy.client={SCRIPTED}", "clients=4"]
    words += [CLASSES, "train.epochs=1"]
    words += ["rounds=9", "eval.every=9", f"out={Path('run').absolute()}"]
    arguments = copy_project("app"), "site", "-c", f"overrides='{' '.join(words)}'"
    with ThreadPoolExecutor() as threads, ExitStack() as on_failure:
        output = threads.submit(flwr_run, *arguments, env=site.env)
        on_failure.callback(processes.kill_all, site.env)  # or the thread would wait for the run
        wait_until_held(second)
        during = status()
        site.add_device(3)
        follow_script(site, [3])
        site.start_device(3)
        wait_until(lambda: len(site.audit("took_part")) == 4, pause=0.1)
        second.unlink()
        wait_until_held(fourth)
        assert main(["deploy", "revoke", str(site.kit.path), "2"]) == 0
        fourth.unlink()
        assert "Results are in" in output.result()
        on_failure.pop_all()

    assert [record["sampled"] for record in metrics("run")] == [3, 3] + [4] * 7
    gone = {"2": "it is offline"}
    too_large = "its reply is larger than the 8.5 MB that the run allows"
    failures = [record.get("failures") for record in metrics("run")]
    assert failures == [None] * 3 + [gone, gone | {"1": too_large}] + [gone] * 4
    assert "Round 4: client 2 (north) is left out" in warnings_of("run")
    assert "The ClientApp grew" in site.log(0)
    assert "The ClientApp died" in site.log(1)

    lie = "it claims to be client 3, but its key is that of device 7"
    assert f"Device 7 cannot join: {lie}" in warnings_of("run")
    # Twice, if it is also the node that is asked whether these are devices at all.
    assert set(re.findall(r"Receiving: (\S+)", site.log(7))) == {"query.count_nodes"}
    assert not site.kit.device_folder(7).runs.exists()
    assert main(["deploy", "check", str(site.kit.device_folder(7).path)]) == 1
    assert "The key is that of device 7, and partition-id is 3" in capsys.readouterr().out

    (going,) = during["runs"]
    assert (going["folder"], going["round"], going["rounds"]) == (str(Path("run").absolute()), 1, 9)
    assert [device["online"] for device in during["devices"]] == [True] * 4
    north, liar = during["devices"][2:]
    assert (north["name"], north["version"]) == ("north", fedweave.__version__)
    assert sum(north["images"].values()) == len(list((site.sites / "site2").rglob("*.png")))
    assert liar["last_error"].startswith(lie)
    north = status()["devices"][2]
    assert (north["revoked"], north["online"], bool(north["last_seen"])) == (True, False, True)

    assert sorted(line["device"] for line in site.audit("took_part")) == [0, 1, 2, 3]
    assert {line["device"] for line in site.audit("joined")} == {0, 1, 2, 3, 7}
    refused = [(line["device"], line["reason"]) for line in site.audit("refused")]
    assert sorted(refused) == [(1, too_large), (2, "its key is revoked"), (7, lie)]


@pytest.mark.exhaustive
def test_the_demo_gives_the_bits_of_its_simulation_and_leaves_nothing_running(flower_env):
    words = [*SMALL, "clients=2", "rounds=2", "partition.groups=2", "eval.per_class=true"]
    done = processes.fedweave("deploy", "demo", *words, "out=demo", env=flower_env)
    assert done.returncode == 0, done.stderr
    assert not processes.started_with(flower_env)
    local = run("local", "secure=true", base=words)
    summed = {"baseline_accuracy": summary(local)["baseline_accuracy"]}  # devices log it each round
    assert records_of("demo/run") == [record | summed for record in records_of(local)]


def warnings_of(folder):
    return Path(folder, "warnings.log").read_text()


FOREIGN_APP = """
from pathlib import Path
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.query()
def leave_a_mark(message, context):
    Path("mark").touch()
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    queries = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
    for reply in grid.send_and_receive(queries):
        print("answer:", reply.error.reason)
"""
FOREIGN_PROJECT = """
project = {name = "foreign", version = "1.0.0", description = "Not fedweave", license = "MIT"}
[tool.flwr.app]
publisher = "someone"
components = {serverapp = "foreign:server", clientapp = "foreign:client"}
"""


@pytest.mark.exhaustive
def test_strangers_are_turned_away_and_a_device_runs_no_code_but_its_own(site, capsys):
    def check(client):
        capsys.readouterr()
        code = main(["deploy", "check", str(site.kit.device_folder(client).path)])
        return code, capsys.readouterr().out

    other = Site(Path("other kit"), site.env).kit.device_folder(0)
    shutil.copy(other.key, site.kit.device_folder(1).key)
    shutil.copy(other.authority, site.kit.device_folder(2).authority)
    assert "No fedweave server answers" in check(0)[1]
    site.start_server()
    assert (check(0)[0], check(0)[1].count(" ok ")) == (0, 7)
    assert "does not admit this key" in check(1)[1]
    assert "does not vouch for" in check(2)[1]
    for client in range(3):
        site.start_device(client)
    site.wait_for(0, "SuperNode ID")
    site.wait_for(1, "Failed to initialize the connection")
    site.stop(1)

    trusting = ssl.create_default_context(cafile=site.kit.server.authority)
    settings, call = site.kit.server.settings(), "/v1/control/list-nodes"
    headers = {"content-type": "application/protobuf"}
    for address, status in ((settings.control_address, 200), (settings.address, 404)):
        answer = httpx.post(
            f"https://{address}{call}", headers=headers, verify=trusting, trust_env=False
        )
        assert answer.status_code == status

    Path("foreign").mkdir()
    Path("foreign/foreign.py").write_text(FOREIGN_APP)
    Path("foreign/pyproject.toml").write_text(FOREIGN_PROJECT)
    output = flwr_run("foreign", "site", env=site.env)
    assert output.count("answer:") == output.count("answer: the device speaks protocol") == 1
    assert not list(Path().rglob("mark"))
    assert "SuperNode ID" not in site.log(1) + site.log(2)
    (refused,) = site.audit("refused")
    assert (refused["reason"], refused["address"]) == ("unknown key", "127.0.0.1")

    assert main(["deploy", "revoke", str(site.kit.path), "0"]) == 0
    site.wait_for(0, "The SuperNode ended")
    assert check(0)[0] == 1
