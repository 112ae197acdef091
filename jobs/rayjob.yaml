# The shape of cluster.yaml, for KubeRay: kubectl apply -f jobs/rayjob.yaml
# Build the image from jobs/Dockerfile. docs/cluster.md says what has been tested.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: packing
spec:
  # Kubernetes does not tell Ray which nodes may come, so the workers and their GPUs are named.
  entrypoint: >-
    python /app/jobs/train.py /app/jobs/full_8b.yaml train.workers=16 train.use_gpu=true
    data.sources=[s3://REPLACE/chats] run.dir=s3://REPLACE/runs/full-8b
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "300"}
  backoffLimit: 3  # Ray does not retry a driver; a new one resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP  # reach the dashboard with kubectl port-forward
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          nodeSelector: {karpenter.sh/capacity-type: on-demand}
          containers:
            - name: ray
              image: REPLACE/packing:0.1.0
              env:
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}
              resources:
                limits: {cpu: 4, memory: 24Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {karpenter.sh/capacity-type: spot}
            containers:
              - name: ray
                image: REPLACE/packing:0.1.0
                resources:
                  limits: {cpu: 15, memory: 28Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {object-spilling-directory: /scratch}
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {karpenter.sh/capacity-type: on-demand, node.kubernetes.io/instance-type: p5.48xlarge}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: REPLACE/packing:0.1.0
                env: [{name: HF_HOME, value: /scratch/hub}]
                volumeMounts: [{name: scratch, mountPath: /scratch}]
                resources:
                  limits: {cpu: 180, memory: 1800Gi, nvidia.com/gpu: 8, vpc.amazonaws.com/efa: 32}
            volumes: [{name: scratch, emptyDir: {}}]
