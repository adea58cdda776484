"""A kit's own scripts: a real SuperLink and three SuperNodes, with TLS and node authentication."""

import shutil
import signal
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from fedweave.cli.main import main
from fedweave.deployment.kit import Kit
from tests.support.processes import (
    PATIENCE,
    copy_project,
    flower_environment,
    flwr_run,
    free_port,
    kill_all,
    living,
    started,
    wait_until,
)
from tests.support.runs import metrics, run, summary
from tests.support.sites import RECIPE, SHAPE, give_data, in_simulation, write_sites

pytestmark = [pytest.mark.deployment, pytest.mark.slow]


class Site:
    """A kit with its data, and the processes that its scripts start."""

    def __init__(self, path, environment):
        address = ["--address", f"127.0.0.1:{free_port()}", "--control-port", str(free_port())]
        assert main(["deploy", "init", str(path), "--devices", "3", *address]) == 0
        self.kit, self.scripts = Kit.open(path), {}
        self.logs, self.forgotten = path.parent, {}
        self.env = environment | {"FLWR_HOME": str(self.kit.server.flower_home)}

    def start(self, name, folder):
        self.forgotten[name] = 0
        with (self.logs / f"{name}.log").open("w") as log:
            self.scripts[name] = subprocess.Popen(
                [folder / "start.sh"], stdout=log, stderr=log, env=self.env
            )

    def start_server(self):
        self.start("server", self.kit.server.path)
        self.wait_for("server", "Serving")

    def start_device(self, client):
        self.start(client, self.kit.device_folder(client).path)

    def start_all(self):
        self.start_server()
        for client in range(3):
            self.start_device(client)
        for client in range(3):
            self.wait_for(client, "SuperNode ID")

    def log(self, name):
        return (self.logs / f"{name}.log").read_text()[self.forgotten[name] :]

    def forget_logs(self):
        for name in self.scripts:
            self.forgotten[name] += len(self.log(name))

    def wait_for(self, name, text, times=1):
        def is_there():
            assert self.scripts[name].poll() is None, self.log(name)
            return self.log(name).count(text) >= times

        wait_until(is_there, pause=0.1)

    def stop(self, name):
        self.scripts[name].terminate()
        self.scripts[name].wait(PATIENCE)

    def kill_program(self, name, command):
        """SIGKILL for the SuperNode or SuperLink that a script runs. Returns all that it ran."""
        supervisors = psutil.Process(self.scripts[name].pid).children()
        (supervisor,) = (each for each in supervisors if command in each.cmdline())
        (program,) = supervisor.children()
        family = [process for each in supervisors for process in each.children(recursive=True)]
        program.send_signal(signal.SIGKILL)
        return family

    def file_on(self, client, name):
        """In the folder of the device's newest run."""
        return max(self.kit.device_folder(client).runs.glob("[0-9]*")) / name


@contextmanager
def site_with_data(folder):
    site = Site(folder / 'a "kit", ü', flower_environment(folder / "home"))
    site.sites = write_sites(folder / "sites")
    for client in range(3):
        give_data(site.sites, client, site.kit.device_folder(client).path)
    try:
        yield site
    finally:
        kill_all(site.env)


@pytest.fixture
def site(tmp_path):
    with site_with_data(tmp_path) as site:
        yield site


class TestThreeDevices:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, tmp_path_factory):
        with site_with_data(tmp_path_factory.mktemp("site")) as site:
            site.start_all()
            yield site

    def test_fedapa_gives_the_bits_of_the_local_engine(self, site):
        overrides = [
            "dataset=devices",
            *SHAPE,
            *RECIPE,
            "rounds=2",
            f"out={Path('run').absolute()}",
        ]
        config = f"overrides='{' '.join(overrides)}'"
        assert "Results are in" in flwr_run(copy_project("app"), "site", "-c", config, env=site.env)
        local = run("local", "rounds=2", base=in_simulation(site.sites))
        assert [r | {"seconds": 0} for r in metrics("run")] == [
            r | {"seconds": 0} for r in metrics(local)
        ]
        assert Path("run/mixing.npy").read_bytes() == (local / "mixing.npy").read_bytes()
        for client in range(3):
            model = f"models/client-{client}.safetensors"
            assert site.file_on(client, model).read_bytes() == (local / model).read_bytes()

    def test_a_killed_supernode_keeps_its_head_and_a_killed_superlink_is_resumed(self, site):
        """At a quorum of all, nothing may be lost, so the end must be that of an unbroken run."""
        site.forget_logs()
        classes = "dataset.classes=[five,four,one,three,two,zero]"
        command = ["engine=flower", "engine.connection=site", *SHAPE, *RECIPE, "clients=3", classes]
        with started(
            "run", *command, "quorum=1", "rounds=3", "eval.every=3", "out=run", env=site.env
        ) as launcher:
            site.wait_for(1, "Received successfully", times=3)  # the query, round 1 and round 2
            family = site.kill_program(1, "flower-supernode")
            site.wait_for(1, "SuperNode ID")
            assert not living(family)
            # A try before its old heartbeat expired would have been turned away, and ended too.
            assert site.log(1).count("The SuperNode ended") == 1
            site.wait_for(0, "ROUND 3")
            family = site.kill_program("server", "flower-superlink")
            assert launcher.wait(PATIENCE) == 1
        assert "Round 2: 2 of 3 answered" in Path("process.log").read_text()
        assert site.scripts["server"].wait(PATIENCE) == 1
        wait_until(lambda: not living(family))
        site.start_server()
        with started("resume", "run", env=site.env) as launcher:
            assert launcher.wait(2 * PATIENCE) == 0, Path("process.log").read_text()
        assert (summary("run")["status"], summary("run")["rounds"]) == ("finished", 3)
        local = run("local", "rounds=3", base=in_simulation(site.sites))
        for client in range(3):
            model = f"models/client-{client}.safetensors"
            assert site.file_on(client, model).read_bytes() == (local / model).read_bytes()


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
    assert (check(0)[0], check(0)[1].count(" ok ")) == (0, 6)
    assert "does not admit this key" in check(1)[1]
    assert "does not vouch for" in check(2)[1]
    for client in range(3):
        site.start_device(client)
    site.wait_for(0, "SuperNode ID")
    site.wait_for(1, "Failed to initialize the connection")
    site.stop(1)

    trusting = ssl.create_default_context(cafile=site.kit.server.authority)
    facts, call = site.kit.server.facts(), "/v1/control/list-nodes"
    headers = {"content-type": "application/protobuf"}
    for address, status in ((facts.control_address, 200), (facts.address, 404)):
        answer = httpx.post(
            f"https://{address}{call}", headers=headers, verify=trusting, trust_env=False
        )
        assert answer.status_code == status

    Path("foreign").mkdir()
    Path("foreign/foreign.py").write_text(FOREIGN_APP)
    Path("foreign/pyproject.toml").write_text(FOREIGN_PROJECT)
    output = flwr_run("foreign", "site", env=site.env)
    assert output.count("answer:") == output.count("answer: it is a device with its own") == 1
    assert not list(Path().rglob("mark"))
    assert "SuperNode ID" not in site.log(1) + site.log(2)

    assert main(["deploy", "revoke", str(site.kit.path), "0"]) == 0
    site.wait_for(0, "The SuperNode ended")
    assert check(0)[0] == 1
