"""A kit with data on its devices, and the real processes that its scripts start."""

import json
import subprocess
from contextlib import contextmanager

import psutil

from fedweave.cli.main import main
from fedweave.deployment.kit import Kit
from fedweave.engines.programs import LOOPBACK
from tests.support.processes import (
    PATIENCE,
    flower_environment,
    free_port,
    kill_all,
    living,
    wait_until,
)
from tests.support.sites import give_data, write_sites

SUPERNODE, CLIENT_APP = "fedweave.deployment.supernode", "fedweave.deployment.resident"


class Site:
    """A kit with its data, and the processes that its scripts start."""

    def __init__(self, path, environment, host=LOOPBACK):
        address = ["--address", f"{host}:{free_port()}", "--control-port", str(free_port())]
        assert main(["deploy", "init", str(path), "--devices", "3", *address]) == 0
        self.kit, self.scripts = Kit.open(path), {}
        config = self.kit.server.config  # under another name it would listen on every interface
        config.write_text(json.dumps(json.loads(config.read_text()) | {"listen": LOOPBACK}))
        self.logs = path.parent
        self.env = environment | {"FLWR_HOME": str(self.kit.server.flower_home)}

    def start(self, name, folder, **variables):
        with (self.logs / f"{name}.log").open("w") as log:
            self.scripts[name] = subprocess.Popen(
                [folder / "start.sh"], stdout=log, stderr=log, env=self.env | variables
            )

    def start_server(self, **variables):
        self.start("server", self.kit.server.path, **variables)
        self.wait_for("server", "Serving")

    def start_device(self, client, **variables):
        self.start(client, self.kit.device_folder(client).path, **variables)

    def add_device(self, client):
        assert main(["deploy", "add", str(self.kit.path), str(client)]) == 0
        give_data(self.sites, client % 3, self.kit.device_folder(client).path)

    def configure(self, client, old, new):
        file = self.kit.device_folder(client).config
        file.write_text(file.read_text().replace(old, new))

    def audit(self, event):
        lines = map(json.loads, self.kit.server.records.audit_log.read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def log(self, name):
        return (self.logs / f"{name}.log").read_text()

    def wait_for(self, name, text, times=1):
        def is_there():
            assert self.scripts[name].poll() is None, self.log(name)
            return self.log(name).count(text) >= times

        wait_until(is_there, pause=0.1)

    def stop(self, name):
        self.scripts[name].terminate()
        self.scripts[name].wait(PATIENCE)

    def processes(self, name, word):
        """Those of a script that have `word` in their command, apart from their supervisors."""
        family = living(psutil.Process(self.scripts[name].pid).children(recursive=True))
        commands = {each: " ".join(each.cmdline()) for each in family}
        return [
            each for each, line in commands.items() if word in line and "supervisor" not in line
        ]

    def kill_program(self, name, word):
        """SIGKILL for the SuperNode or SuperLink that a script runs. Returns all that it ran."""
        family, (program,) = self.processes(name, ""), self.processes(name, word)
        program.kill()
        return family

    def file_on(self, client, name):
        """In the folder of the device's newest run."""
        return max(self.kit.device_folder(client).runs.glob("[0-9]*")) / name


@contextmanager
def site_with_data(folder, host=LOOPBACK):
    site = Site(folder / 'a "kit", ü', flower_environment(folder / "home"), host)
    site.sites = write_sites(folder / "sites")
    for client in range(3):
        give_data(site.sites, client, site.kit.device_folder(client).path)
    try:
        yield site
    finally:
        kill_all(site.env)
