# Your own H100 nodes with NVIDIA's GPU operator, InfiniBand, MinIO and Prometheus.
# Replace what is in capitals, and first create the Secret:
#   kubectl create secret generic aios-credentials --from-env-file=credentials.env
image:
  repository: YOUR-REGISTRY/aios-ray
storage:
  uri: s3://aios/team
  endpoint: http://minio.minio.svc:9000
  region: us-east-1
envFromSecret: aios-credentials
gpuWorkers:
  maxReplicas: 2
  # The resource's name is the one that your RDMA device plugin advertises.
  extraResources:
    rdma/rdma_shared_device_a: 1
  env:
    NCCL_IB_HCA: mlx5
rbac:
  submitters:
    - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: YOUR-TEAM}
networkPolicy:
  operatorNamespace: kuberay
gc:
  enabled: true
  maxSize: 2TB
podMonitor:
  enabled: true
