"""What is shipped for clusters, as far as it can be checked with no cloud."""

import fnmatch
import json
import re
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import ray
import yaml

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
    assert spec["jobId"] in head["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    (shared,) = (mount["name"] for mount in gpu["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert {"name": shared, "emptyDir": {"medium": "Memory"}} in gpu["volumes"]
    _, script, recipe, *overrides = spec["entrypoint"].replace("/app/", f"{ROOT}/").split()
    config = load_config(recipe, overrides)
    assert Path(script).exists() and not engine_settings(config).idle_notices(config.train.workers)


def test_all_nodes_install_one_list_which_is_the_projects_with_the_tuned_path():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        library for name in ("flash", "float8", "qlora", "images") for library in project["optional-dependencies"][name]
    ]
    assert (ROOT / "jobs/requirements.txt").read_text().splitlines()[1:] == project["dependencies"] + extras
    for file in ("cluster.yaml", "jobs/Dockerfile"):
        assert re.search(r"pip install .*-r \S+requirements.txt -c \S+constraints.txt", (ROOT / file).read_text())
    assert "pip: jobs/requirements.txt" in (ROOT / "jobs/runtime_env.yaml").read_text()
