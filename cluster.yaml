# Ray's launcher on AWS: ray up cluster.yaml. docs/cluster.md says what to fill in, and what has been tested.
cluster_name: packing
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone: a placement group cannot span two
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # runs the driver and the feeder, which take no CPU from Ray's count
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      InstanceType: m7i.2xlarge
      # AWS's image with the NVIDIA driver, EFA and its NCCL plug-in. It mounts local disks at /opt/dlami/nvme.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: &profile {Name: REPLACE-WITH-AN-INSTANCE-PROFILE}
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
      NetworkInterfaces: &network
        - &interface
          DeviceIndex: 0
          SubnetId: subnet-REPLACE
          Groups: [sg-REPLACE]  # all traffic within the group, and SSH from your address; nothing else
          AssociatePublicIpAddress: true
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
      NetworkInterfaces:
        - {<<: *interface, NetworkCardIndex: 0, InterfaceType: efa}

file_mounts:
  ~/requirements.txt: jobs/requirements.txt
  ~/.ray/auth_token: ~/.ray/auth_token  # made by: ray get-auth-token --generate

# The versions that the tests run with. torch brings its own CUDA libraries and its own flash varlen kernel.
setup_commands:
  - test -d ~/env || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/env)
  - grep -q env/bin/activate ~/.bashrc || echo 'source ~/env/bin/activate' >> ~/.bashrc
  - ~/env/bin/pip install -r ~/requirements.txt 'ray[default]==2.61.0' torch==2.13.0 transformers==5.27.1 boto3

# The dashboard listens on the head's loopback. `ray dashboard cluster.yaml` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=1 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    DISK=$(test -d /opt/dlami/nvme && echo /opt/dlami/nvme || echo /tmp); mkdir -p $DISK/hub $DISK/spill;
    HF_HOME=$DISK/hub FI_PROVIDER=efa ray start --address=$RAY_HEAD_IP:6379 --object-spilling-directory=$DISK/spill
