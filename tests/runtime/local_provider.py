"""A node provider for Ray's autoscaler whose instances are local processes. The autoscaler imports it by name."""

import json
import os
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import TAG_RAY_NODE_KIND, TAG_RAY_NODE_STATUS, TAG_RAY_USER_NODE_TYPE


class LocalProvider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self.tags = {
            "head": {TAG_RAY_NODE_KIND: "head", TAG_RAY_USER_NODE_TYPE: "head", TAG_RAY_NODE_STATUS: "up-to-date"}
        }
        self.processes = {}

    def non_terminated_nodes(self, tag_filters):
        return [node for node, tags in list(self.tags.items()) if tag_filters.items() <= tags.items()]

    def is_running(self, node_id):
        return node_id in self.tags

    def is_terminated(self, node_id):
        return node_id not in self.tags

    def node_tags(self, node_id):
        return self.tags.get(node_id, {})

    def set_node_tags(self, node_id, tags):
        self.tags[node_id].update(tags)

    def internal_ip(self, node_id):
        return "127.0.0.1"

    external_ip = internal_ip

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            node = uuid.uuid4().hex
            sizes = [f"--num-cpus={int(resources['CPU'])}", f"--num-gpus={int(resources.get('GPU', 0))}"]
            env = {**os.environ, "RAY_CLOUD_INSTANCE_ID": node, "RAY_NODE_TYPE_NAME": tags[TAG_RAY_USER_NODE_TYPE]}
            self.processes[node] = psutil.Popen(
                [*self.provider_config["command"], *sizes], env=env, stdout=subprocess.DEVNULL
            )
            self.tags[node] = {**tags, TAG_RAY_NODE_STATUS: "up-to-date"}
        self._publish()

    def terminate_node(self, node_id):
        with suppress(psutil.Error, KeyError):
            process = self.processes.pop(node_id)
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    member.kill()
        self.tags.pop(node_id, None)
        self._publish()

    def _publish(self):
        with Path(self.provider_config["history"]).open("a") as file:
            file.write(json.dumps(sorted(tags[TAG_RAY_USER_NODE_TYPE] for tags in self.tags.values())) + "\n")
