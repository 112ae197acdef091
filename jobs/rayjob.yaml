# The shape of cluster.yaml, for KubeRay 1.6 or newer: kubectl apply -f jobs/rayjob.yaml
# Build the image from jobs/Dockerfile, which installs flash-attn 4. docs/cluster.md says what has been tested.
apiVersion: v1
kind: ServiceAccount  # every pod reads data or writes the run. KubeRay also gives it the autoscaler's role.
metadata:
  name: packing
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::REPLACE:role/packing"}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: packing
spec:
  jobId: packing
  # Kubernetes does not tell Ray which nodes may come, so the workers and their GPUs are named.
  entrypoint: >-
    python /app/jobs/train.py /app/jobs/full_8b.yaml train.workers=16 train.use_gpu=true
    data.sources=[s3://REPLACE/chats] run.dir=s3://REPLACE/runs/full-8b
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "300"}
  backoffLimit: 3  # Ray does not retry a driver; a new one resumes
  shutdownAfterJobFinishes: true
  submitterPodTemplate:  # it follows the log, and the job fails once it has been evicted three times
    metadata:
      annotations: {karpenter.sh/do-not-disrupt: "true"}
    spec:
      restartPolicy: Never
      nodeSelector: {karpenter.sh/capacity-type: on-demand}
      containers:
        - name: ray-job-submitter
          image: REPLACE/packing:0.2.0
          resources:
            requests: {cpu: 1, memory: 1Gi, ephemeral-storage: 30Gi}  # so that its node has room for the image
            limits: {cpu: 1, memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # this Ray starts no head without a token
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP  # reach the dashboard with kubectl port-forward
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          annotations: {karpenter.sh/do-not-disrupt: "true"}  # or Karpenter evicts it to save money
        spec:
          serviceAccountName: packing
          terminationGracePeriodSeconds: 360  # for the run to finish its step and save
          nodeSelector: {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: ray
              image: REPLACE/packing:0.2.0
              env:
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}
                - {name: DRIVER_PID_FILE, value: /tmp/driver.pid}  # jobs/train.py writes it
              # Kubernetes signals only Ray, so this signals the driver. It saves and exits with 143, and KubeRay, which
              # is given time to see that the job has FAILED, retries. After `ray job stop` it would count as complete.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - >-
                        driver=$(cat "$DRIVER_PID_FILE") && kill -TERM "$driver" || exit 0;
                        while kill -0 "$driver"; do sleep 1; done; sleep 15
              resources:
                requests: {ephemeral-storage: 100Gi}  # for logs, converted data, and a LoRA run's base in the export
                limits: {cpu: 4, memory: 24Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        template:
          spec:
            restartPolicy: Never
            serviceAccountName: packing
            nodeSelector: {karpenter.sh/capacity-type: spot}
            containers:
              - name: ray
                image: REPLACE/packing:0.2.0
                resources:
                  requests: {ephemeral-storage: 50Gi}
                  limits: {cpu: 15, memory: 28Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {object-spilling-directory: /scratch}
        template:
          metadata:
            annotations: {karpenter.sh/do-not-disrupt: "true"}
          spec:
            restartPolicy: Never
            serviceAccountName: packing
            terminationGracePeriodSeconds: 360
            nodeSelector: {karpenter.sh/capacity-type: on-demand, node.kubernetes.io/instance-type: p5.48xlarge}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: REPLACE/packing:0.2.0
                env:
                  - {name: HF_HOME, value: /scratch/hub}
                  - {name: FI_EFA_USE_HUGE_PAGE, value: "0"}  # Karpenter finds no node for a pod that asks for any
                volumeMounts: [{name: scratch, mountPath: /scratch}, {name: shared-mem, mountPath: /dev/shm}]
                securityContext: {capabilities: {add: [IPC_LOCK]}}  # EFA pins the memory that it sends from
                lifecycle:  # a node that drains makes the run save at once, and its workers stay for that
                  preStop:
                    exec:
                      command:
                        - sh
                        - -c
                        - >-
                          ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message eviction
                          --deadline-remaining-seconds 340; while pgrep -f '[r]ay::RayTrainWorker'; do sleep 2; done
                resources:
                  requests: {ephemeral-storage: 1000Gi}  # for /scratch, on the instance's own disks
                  limits: {cpu: 180, memory: 1800Gi, nvidia.com/gpu: 8, vpc.amazonaws.com/efa: 32}
            volumes:
              - {name: scratch, emptyDir: {}}
              - {name: shared-mem, emptyDir: {medium: Memory}}  # for NCCL and Ray's object store; the default is 64 MB
