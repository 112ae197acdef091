"""What is shipped for clusters, as far as it can be checked with no cloud."""

import fnmatch
import json
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import jsonschema
import psutil
import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.command_runner import _with_interactive

from packing.api.load_config import load_config
from packing.training.worker.settings import engine_settings
from tests.support import ROOT

LAUNCHER = (ROOT / "cluster.yaml").read_text()
ACCOUNT, RAY_JOB = yaml.safe_load_all((ROOT / "jobs/rayjob.yaml").read_text())


def test_cluster_yaml_is_valid_and_keeps_the_dashboard_private():
    settings = yaml.safe_load(LAUNCHER)
    jsonschema.validate(settings, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    assert "--dashboard-host=127.0.0.1" in settings["head_start_ray_commands"][-1]
    commands = [command for key in settings if key.endswith("_commands") for command in settings[key]]
    assert len(commands) > 4
    for command in commands:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    groups = settings["available_node_types"]
    assert [name for name, group in groups.items() if "InstanceMarketOptions" in group["node_config"]] == ["cpu"]


@pytest.mark.parametrize("key", ["head_start_ray_commands", "worker_start_ray_commands"])
def test_the_limits_reach_ray_when_its_launcher_runs_the_command(key, tmp_path):
    # Only root may raise a limit, so this sudo sets a low one on the same process.
    (tmp_path / ".bashrc").write_text(
        'sudo() { [ "$1 $2" = "prlimit --pid" ] && prlimit --pid "$3" --nofile=777; }\n'
        'ray() { sh -c "ulimit -n"; }\n'
        "mkdir() { :; }\n"
    )
    command = " ".join(_with_interactive(yaml.safe_load(LAUNCHER)[key][-1]))
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    output = subprocess.check_output(
        command, shell=True, env=environment, stdin=subprocess.DEVNULL, start_new_session=True, text=True
    )
    assert output.split()[-1] == "777"


def test_rays_launcher_asks_a_mock_of_aws_for_every_network_card(tmp_path, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    import boto3
    from botocore.validate import validate_parameters
    from moto import mock_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    with mock_aws():
        ec2 = boto3.client("ec2", "us-east-1")
        asked = []
        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        private = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24", AvailabilityZone="us-east-1a")["Subnet"]
        group = ec2.create_security_group(GroupName="packing", Description="all", VpcId=vpc)["GroupId"]
        settings = yaml.safe_load(LAUNCHER.replace("subnet-REPLACE", private["SubnetId"]).replace("sg-REPLACE", group))
        settings["auth"]["ssh_private_key"] = str(tmp_path / "key")  # or it would make one in the home folder
        for node_type in settings["available_node_types"].values():
            node_type["node_config"]["KeyName"] = "key"
        settings = AWSNodeProvider.bootstrap_config(settings)
        provider = AWSNodeProvider(settings["provider"], "packing")
        monkeypatch.setattr(provider.ec2_fail_fast, "create_instances", lambda **request: asked.append(request) or [])
        provider.create_node(settings["available_node_types"]["gpu"]["node_config"], {}, 1)
    (request,) = asked
    validate_parameters(request, ec2.meta.service_model.operation_model("RunInstances").input_shape)
    interfaces = request["NetworkInterfaces"]
    cards = [(card["NetworkCardIndex"], card["DeviceIndex"], card["InterfaceType"]) for card in interfaces]
    assert cards == [(0, 0, "efa"), *((card, 1, "efa-only") for card in range(1, 32))]
    assert not any("AssociatePublicIpAddress" in interface for interface in interfaces)
    parameter = request["ImageId"].replace("resolve:ssm:", "arn:aws:ssm:us-east-1::parameter")
    rules = json.loads((ROOT / "jobs/iam_policy.json").read_text())["Statement"]
    assert any(rule["Action"] == "ssm:GetParameters" and fnmatch.fnmatch(parameter, rule["Resource"]) for rule in rules)


def test_the_ray_job_has_a_token_an_account_time_to_save_and_no_idle_gpu():
    spec = RAY_JOB["spec"]
    cluster = spec["rayClusterSpec"]
    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    head, _, gpu = pods = [group["template"]["spec"] for group in groups]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "jobs/constraints.txt").read_text().split()
    assert {pod["serviceAccountName"] for pod in pods} == {ACCOUNT["metadata"]["name"]}
    assert [(group["groupName"], group["minReplicas"]) for group in groups[1:]] == [("cpu", 0), ("gpu", 0)]
    stopping = int(yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"])
    assert min(pod["terminationGracePeriodSeconds"] for pod in (head, gpu)) > stopping
    (shared,) = (mount["name"] for mount in gpu["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": shared, "emptyDir": {"medium": "Memory"}} in gpu["volumes"]
    _, script, recipe, *overrides = spec["entrypoint"].replace("/app/", f"{ROOT}/").split()
    config = load_config(recipe, overrides)
    assert Path(script).exists() and not engine_settings(config).idle_notices(config.train.workers)


def test_karpenter_knows_every_resource_and_leaves_the_run_alone():
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    cpu, gpu = (group["template"] for group in cluster["workerGroupSpecs"])
    needed_pods = [RAY_JOB["spec"]["submitterPodTemplate"], cluster["headGroupSpec"]["template"], gpu]
    assert all(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true" for pod in needed_pods)
    known = {"cpu", "memory", "ephemeral-storage", "nvidia.com/gpu", "vpc.amazonaws.com/efa"}
    for pod in [*needed_pods, cpu]:
        resources = pod["spec"]["containers"][0]["resources"]
        assert {*resources["requests"], *resources["limits"]} <= known
        assert "ephemeral-storage" in resources["requests"]
    assert {"name": "FI_EFA_USE_HUGE_PAGE", "value": "0"} in gpu["spec"]["containers"][0]["env"]


# jobs/train.py, around a command that takes a moment to save when it is told to stop.
DRIVER = """
import runpy, signal, sys, time, types

def main(_):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("training", flush=True)
    number = signal.sigwait([signal.SIGTERM])
    time.sleep(0.2)
    print("saved", flush=True)
    sys.exit(128 + number)

sys.modules["packing.cli"] = types.SimpleNamespace(main=main)
runpy.run_path("jobs/train.py", run_name="__main__")
"""


def test_an_evicted_head_lets_the_driver_save_and_fail_so_that_kuberay_retries(tmp_path):
    (head,) = RAY_JOB["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    hook = head["lifecycle"]["preStop"]["exec"]["command"]
    assert "DRIVER_PID_FILE" in [variable["name"] for variable in head["env"]]
    (tmp_path / "sleep").write_text("#!/bin/sh\n/bin/sleep 0.01\n")
    (tmp_path / "sleep").chmod(0o755)
    environment = {"DRIVER_PID_FILE": str(tmp_path / "pid"), "PATH": f"{tmp_path}:/usr/bin:/bin"}  # it has no `ray`
    subprocess.run(hook, env=environment, check=True, timeout=60)  # no job has started yet

    # As under Ray, the driver's parent is a shell.
    job_command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", DRIVER]
    with subprocess.Popen(job_command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "training\n"
        try:
            subprocess.run(hook, env=environment, check=True, timeout=60)
            assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
        finally:
            with suppress(psutil.NoSuchProcess):
                for driver in psutil.Process(job.pid).children():
                    driver.kill()
        assert job.stdout.read() == "saved\n"
    assert job.returncode == 128 + signal.SIGTERM


def test_all_nodes_install_one_list_which_is_the_projects_with_the_tuned_path():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        library for name in ("flash", "float8", "qlora", "images") for library in project["optional-dependencies"][name]
    ]
    assert (ROOT / "jobs/requirements.txt").read_text().splitlines()[1:] == project["dependencies"] + extras
    for file in ("cluster.yaml", "jobs/Dockerfile"):
        assert re.search(r"pip install .*-r \S+requirements.txt -c \S+constraints.txt", (ROOT / file).read_text())
    assert "pip: jobs/requirements.txt" in (ROOT / "jobs/runtime_env.yaml").read_text()


def test_the_oldest_environment_has_every_library_at_its_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name in ("float8", "images", "qlora") for line in project["optional-dependencies"][name]]
    floors = {}
    for requirement in map(Requirement, project["dependencies"] + extras):
        (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        floors[requirement.name] = Version(floor)
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", "")
    pins = " ".join(line for line in makefile.splitlines() if "OLDEST" in line)
    assert {name: Version(pin) for name, pin in re.findall(r"([\w-]+)==([\d.]+)", pins)} == floors
