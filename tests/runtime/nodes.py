"""Clusters of real `ray start --block` processes, on loopback, ended by their ids."""

import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support import ROOT

RAY = str(Path(sys.executable).with_name("ray"))
SMALL = ["--object-store-memory=200000000", "--disable-usage-stats", "--block"]
# `ray start --address` refuses the setting that keeps a node on loopback, taking it to mean Windows or macOS.
# This is the same command, with that one check answered.
JOIN = [
    sys.executable,
    "-c",
    "import types; from ray.scripts import scripts; "
    "scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {'ENABLE_RAY_CLUSTER': True}); "
    "scripts.main()",
    *("start", *SMALL, "--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
]

# Run by every Python on the cluster.
SITE = """
import gc, sys

gc.set_threshold(700, 10, 1000)  # as tests/site/sitecustomize.py does

# The project is not installed here: it must come from the job's upload.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in getattr(finder, "__module__", "")]
"""

ON_LOOPBACK_AND_SILENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "GLOO_SOCKET_IFNAME": "lo",
}
LESS_WORK_AND_WAITING = {
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",  # such workers lack the job's upload, and so would never be used
    "RAY_prestart_worker_first_driver": "0",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5",
    "RAY_health_check_period_ms": "500",  # a dead node refuses at once. A slow one still has the whole timeout.
    "RAY_DATA_AUTOSCALING_REQUEST_EXPIRE_TIME_S": "15",  # an idle CPU node would stay for three minutes
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(root):
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


class Cluster:
    """A head and its nodes. Leaving the `with` block kills them all."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))  # short, for Ray's sockets
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds where it is
        (self.folder / "sitecustomize.py").write_text(SITE)
        self.address = f"127.0.0.1:{free_port()}"
        self.dashboard_port = free_port()
        self.env = {
            # An embedded Ray in this process has put settings of its own into the environment.
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            **ON_LOOPBACK_AND_SILENT,
            **LESS_WORK_AND_WAITING,
            "HOME": str(self.folder),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(self.folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            for pattern in ("node-*.log", "ray/session_latest/logs/monitor.*", "ray/session_latest/logs/job-driver-*"):
                for file in self.folder.glob(pattern):
                    print(f"{file.name}:", file.read_text()[-2500:])
        for process in self.processes:
            kill_tree(process)
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *command, **env):
        """Run a `ray start`, and return its process once the node is up."""
        log = self.folder / f"node-{len(self.processes)}.log"
        with log.open("w") as output:
            process = psutil.Popen(
                command, env=self.env | env, cwd=self.folder, stdout=output, stderr=output, start_new_session=True
            )
        self.processes.append(process)
        self.until(lambda: "Ray runtime started" in log.read_text())
        return process

    def start_head(self, *arguments, **env):
        ports = [
            f"--port={self.address.partition(':')[2]}",
            f"--dashboard-port={self.dashboard_port}",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        self._start(
            RAY, "start", "--head", "--num-cpus=0", f"--temp-dir={self.folder}/ray", *ports, *SMALL, *arguments, **env
        )
        self.until(self._takes_jobs)

    def _takes_jobs(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.dashboard_port)) == 0

    def start_node(self, cpus):
        return self._start(*JOIN, f"--address={self.address}", f"--num-cpus={cpus}")

    def ray_job(self, verb, *arguments):
        """Run `ray job VERB` from the checkout."""
        command = [RAY, "job", verb, f"--address=http://127.0.0.1:{self.dashboard_port}", *arguments]
        done = subprocess.run(command, env=self.env, cwd=ROOT, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr

    def submit(self, job, *command):
        options = ["--runtime-env=jobs/runtime_env.yaml", f"--submission-id={job}", "--no-wait"]
        self.ray_job("submit", *options, "--", *map(str, command))

    def status(self, job):
        """Ask what `ray job status` would, without starting a Python for each poll."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.dashboard_port)) as dashboard:
            headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
            dashboard.request("GET", f"/api/jobs/{job}", headers=headers)
            return json.load(dashboard.getresponse())["status"]

    def final_status(self, job):
        self.until(lambda: self.status(job) not in ("PENDING", "RUNNING"))
        return self.status(job)

    def log(self, job):
        return "".join(file.read_text() for file in self.folder.glob(f"ray/session_latest/logs/job-driver-{job}.log"))

    def drain(self, node):
        """Give notice of a node's preemption, as the autoscaler does for a spot instance."""
        raylet = next(child for child in node.children() if child.name() == "raylet")
        node_id = next(word for word in raylet.cmdline() if word.startswith("--node_id=")).partition("=")[2]
        preemption = 2  # the number of that reason
        deadline_ms = int(time.time() + 600) * 1000
        client = f"ray._raylet.GcsClient(address={self.address!r})"
        code = f"import ray; assert {client}.drain_node({node_id!r}, {preemption}, 'spot', {deadline_ms})[0]"
        subprocess.run([sys.executable, "-c", code], env=self.env, check=True)

    def until(self, condition, job=None):
        """Wait for a condition. Fail if the log of the job, or else of a node, shows an error first."""
        while not condition():
            log = self.log(job) if job else "".join(file.read_text() for file in self.folder.glob("node-*.log"))
            # Ray says "Error:" too when it retries the task of a node that a test has killed.
            relevant = "\n".join(line for line in log.splitlines() if "the task will be retried" not in line)
            failed = "Error:" in relevant or "Traceback" in relevant or "[Errno" in relevant
            assert not failed or condition(), log
            time.sleep(0.2)
