# Ray's launcher on AWS: ray up cluster.yaml. docs/cluster.md says what to fill in, and what has been tested.
cluster_name: packing
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone: a placement group cannot span two
  cache_stopped_nodes: false
  use_internal_ips: true  # AWS gives no public address to an instance with several interfaces

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # runs the driver and the feeder, which take no CPU from Ray's count
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      InstanceType: m7i.2xlarge
      # Ray hands this name to EC2 as it is, so whoever starts instances needs ssm:GetParameters: you, and the head.
      # AWS's image with the NVIDIA driver, EFA and its NCCL plug-in. It mounts local disks at /opt/dlami/nvme.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: &profile {Name: packing}  # with jobs/iam_policy.json
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
      NetworkInterfaces: &network
        - &interface
          DeviceIndex: 0
          SubnetId: subnet-REPLACE  # private, with a NAT gateway
          Groups: [sg-REPLACE]  # all traffic to and from the group itself, and SSH from where you run `ray up`
  cpu:  # tokenizing; a lost actor's blocks are simply made again, so spot instances are safe
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
      NetworkInterfaces: *network
      InstanceMarketOptions: {MarketType: spot}
  gpu:  # on demand: losing one sends the whole run back to its last checkpoint
    resources: {CPU: 192, GPU: 8}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
      Placement: {GroupName: packing}
      NetworkInterfaces:  # one for each of its 32 cards, of 100 Gb/s. Only the first takes an IP address.
        - {<<: *interface, NetworkCardIndex: 0, InterfaceType: efa}
        - &card {<<: *interface, NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 2}
        - {<<: *card, NetworkCardIndex: 3}
        - {<<: *card, NetworkCardIndex: 4}
        - {<<: *card, NetworkCardIndex: 5}
        - {<<: *card, NetworkCardIndex: 6}
        - {<<: *card, NetworkCardIndex: 7}
        - {<<: *card, NetworkCardIndex: 8}
        - {<<: *card, NetworkCardIndex: 9}
        - {<<: *card, NetworkCardIndex: 10}
        - {<<: *card, NetworkCardIndex: 11}
        - {<<: *card, NetworkCardIndex: 12}
        - {<<: *card, NetworkCardIndex: 13}
        - {<<: *card, NetworkCardIndex: 14}
        - {<<: *card, NetworkCardIndex: 15}
        - {<<: *card, NetworkCardIndex: 16}
        - {<<: *card, NetworkCardIndex: 17}
        - {<<: *card, NetworkCardIndex: 18}
        - {<<: *card, NetworkCardIndex: 19}
        - {<<: *card, NetworkCardIndex: 20}
        - {<<: *card, NetworkCardIndex: 21}
        - {<<: *card, NetworkCardIndex: 22}
        - {<<: *card, NetworkCardIndex: 23}
        - {<<: *card, NetworkCardIndex: 24}
        - {<<: *card, NetworkCardIndex: 25}
        - {<<: *card, NetworkCardIndex: 26}
        - {<<: *card, NetworkCardIndex: 27}
        - {<<: *card, NetworkCardIndex: 28}
        - {<<: *card, NetworkCardIndex: 29}
        - {<<: *card, NetworkCardIndex: 30}
        - {<<: *card, NetworkCardIndex: 31}

file_mounts:
  ~/requirements.txt: jobs/requirements.txt
  ~/constraints.txt: jobs/constraints.txt
  ~/.ray/auth_token: ~/.ray/auth_token  # made by: ray get-auth-token --generate

setup_commands:
  - test -d ~/env || (sudo apt-get update && sudo apt-get install -y python3-dev python3-venv && python3 -m venv ~/env)
  - grep -q env/bin/activate ~/.bashrc || echo 'source ~/env/bin/activate' >> ~/.bashrc
  # The list has flash-attn 4, which builds its kernels on the GPU nodes before step 1.
  - ~/env/bin/pip install -r ~/requirements.txt -c ~/constraints.txt 'ray[default]' boto3

# Ray runs each command in a subshell, whose limits are the ones to raise: $$ would be its parent.
# The dashboard listens on the head's loopback. `ray dashboard cluster.yaml` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    sudo prlimit --pid $BASHPID --nofile=1048576;
    RAY_enable_autoscaler_v2=1 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

# EFA pins the memory that it sends from.
worker_start_ray_commands:
  - ray stop
  - >-
    sudo prlimit --pid $BASHPID --nofile=1048576 --memlock=unlimited;
    export LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:$LD_LIBRARY_PATH;
    DISK=$(test -d /opt/dlami/nvme && echo /opt/dlami/nvme || echo /tmp); mkdir -p $DISK/hub $DISK/spill;
    HF_HOME=$DISK/hub FI_PROVIDER=efa ray start --address=$RAY_HEAD_IP:6379 --object-spilling-directory=$DISK/spill
