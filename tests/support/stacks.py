"""The two set-ups, as real processes."""

import json
from contextlib import ExitStack, suppress

import httpx

from gardu import Client
from gardu_agent.limits import sandbox_cgroups
from gardu_agent.storage.disk_image import unmount_below
from tests.support.processes import (
    GARDU,
    NO_CERTIFICATES,
    Service,
    clean_env,
    eventually,
    free_port,
    gardu,
)
from tests.support.servers import Redis, balancer

PRICE_IDR = 74_000
CREDIT_IDR = 1_234_567


class Stack:
    # Whether its processes import everything themselves, as they do for a user.
    is_cold = False
    # A fork has neither an agent's command line nor its place among the processes.
    forks_agents = False

    def __init__(self, folder, settings):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.data_dir = folder / "data"
        self.env = {f"GARDU_{name.upper()}": value for name, value in settings.items()}
        self.services = {}
        self.admin_key = None
        self._clients = []

    def __enter__(self):
        try:
            self.start()
            self.admin = self.client(self.admin_key).admin
            self.admin.set_price("cpu", PRICE_IDR)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        for service in reversed(self.services.values()):
            service.stop()
        sandbox_cgroups.remove_abandoned()  # Of agents that were killed with their supervisors.
        for spares in [*self.folder.glob("*/spare-disks"), *self.data_dir.glob("*/*/spare-disks")]:
            unmount_below(spares.parent)  # The scratch disks of an agent that was killed.

    def spawn(self, name, *arguments, env=None, within=()):
        env = clean_env(**(self.env if env is None else env))
        command = [*within, *GARDU, *arguments]
        is_cold = self.is_cold or (arguments[0] == "agent" and not self.forks_agents)
        self.services[name] = Service(command, self.folder / f"{name}.log", is_cold, env=env)
        return self.services[name]

    def client(self, key):
        self._clients.append(Client(self.url, key))
        return self._clients[-1]

    def customer(self, credit_idr=CREDIT_IDR):
        """A client of a new organisation, with `org_id` and `key` beside it."""
        org = self.admin.create_org("Customer")
        self.admin.credit(org.id, credit_idr)
        client = self.client(org.api_key)
        client.org_id, client.key = org.id, org.api_key
        return client

    def join(self, name, slots=2, data_dir=None, runtime="process", env=None, within=(), **more):
        options = {"url": self.url, "token": self.admin.create_join_token().token, "name": name}
        options |= {
            "data-dir": data_dir or self.folder / name,
            "shared-dir": self.folder / "shared",
            "slots": slots,
            "runtime": runtime,
        }
        given = ((option, value) for option, value in (options | more).items() if value is not None)
        arguments = (f"--{option}={value}" for option, value in given)
        agent = self.spawn(name, "agent", *arguments, env=env or {}, within=within)
        agent.until(lambda: self.node_states().get(name) == "ready", f"the agent {name}")
        return agent

    def node_states(self):
        return {node.name: node.state for node in self.admin.nodes()}

    def is_ready(self, url=None):
        with suppress(httpx.TransportError):
            return httpx.get(f"{url or self.url}/readyz", verify=NO_CERTIFICATES).is_success

    def log_files(self):
        return [*self.folder.glob("*.log"), *self.data_dir.glob("nodes/*/agent.log")]

    def assert_sound(self):
        assert self.admin.check_books().differences == []
        for log_file in self.log_files():
            assert "Traceback" not in log_file.read_text(), log_file.read_text()


class Embedded(Stack):
    def __init__(self, folder, nodes=2, slots=2, runtime="process", **settings):
        super().__init__(folder, settings)
        self._fleet = ["--nodes", nodes, *(["--slots", slots] if slots else [])]
        self._fleet += ["--runtime", runtime] if runtime else []

    def start(self):
        up = self.spawn("up", "up", "--data-dir", self.data_dir, "--port", self.port, *self._fleet)
        up.until(self.is_ready, "gardu up")
        self.credentials = json.loads((self.data_dir / "credentials.json").read_text())
        self.admin_key = self.credentials["admin_key"]


class Separate(Stack):
    """PostgreSQL, Redis, and the API, worker and metering as processes of their own."""

    def __init__(self, folder, postgres, nodes=2, slots=2, **settings):
        self.postgres, self.redis = postgres, Redis(folder)
        places = {"database_url": postgres.new_database(), "redis_url": self.redis.url}
        super().__init__(folder, settings | places | {"data_dir": folder / "data"})
        self._nodes, self._slots = nodes, slots

    def start(self):
        made = gardu("admin", "bootstrap", "--json", is_cold=self.is_cold, **self.env)
        assert made.returncode == 0, made.stderr
        self.admin_key = json.loads(made.stdout)["api_key"]
        self._start_services()

    def _start_services(self):
        api = self.spawn("api", "api", "--port", self.port)
        self.spawn("metering", "metering")
        fleet = ["--nodes", self._nodes, "--slots", self._slots, "--runtime", "process"]
        self.spawn("worker", "worker", "--url", self.url, *fleet)
        api.until(self.is_ready, "gardu api")
        self.admin = self.client(self.admin_key).admin
        eventually(lambda: list(self.node_states().values()) == ["ready"] * self._nodes, "nodes")

    def parts(self):
        """Every process of the control plane, by name."""
        own = {name: self.services[name] for name in ("api", "worker", "metering")}
        return own | {"redis": self.redis.service, "postgres": self.postgres.service}

    def __exit__(self, *_):
        super().__exit__()
        self.redis.close()


class Doubled(Separate):
    """Two APIs behind one address, two workers and two metering processes, each with metrics."""

    def __init__(self, *arguments, has_sites=False, **settings):
        super().__init__(*arguments, **settings)
        self._has_sites = has_sites
        self._exits, self.metrics_urls, self.api_urls = ExitStack(), {}, []

    def _start_services(self):
        ports = [self.port, free_port()]
        self.api_urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.url = f"http://127.0.0.1:{self._exits.enter_context(balancer(*ports))}"
        if self._has_sites:
            self.env |= {"GARDU_PUBLIC_URL": self.url, "GARDU_APP_DOMAIN": "localhost"}
        for port, suffix in zip(ports, ("", "-2"), strict=True):
            for command, *options in (("api", "--port", port), ("worker",), ("metering",)):
                address = f"127.0.0.1:{free_port()}"
                self.metrics_urls[command + suffix] = f"http://{address}"
                env = self.env | {"GARDU_METRICS_ADDRESS": address}
                self.spawn(command + suffix, command, *options, env=env)
        for name in self.metrics_urls:
            self.services[name].until(lambda name=name: self.scrape(name), name)
        self.admin = self.client(self.admin_key).admin
        for number in range(self._nodes):
            self.join(f"node-{number}", self._slots)

    def scrape(self, name):
        with suppress(httpx.TransportError):
            url = f"{self.metrics_urls[name]}/metrics"
            return httpx.get(url, verify=NO_CERTIFICATES, timeout=60).text

    def leader(self):
        leads = (n for n in self.metrics_urls if "\ngardu_scheduler_leader 1.0" in self.scrape(n))
        return next(leads, None)

    def __exit__(self, *_):
        super().__exit__()
        self._exits.close()
