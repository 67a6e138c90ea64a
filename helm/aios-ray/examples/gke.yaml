# Google GKE: a3-highgpu-8g nodes (8 H100s), Cloud Storage through Workload Identity.
# Replace what is in capitals.
image:
  repository: YOUR-REGISTRY/aios-ray
storage:
  uri: gs://YOUR-BUCKET/aios
serviceAccount:
  annotations:
    iam.gke.io/gcp-service-account: YOUR-ACCOUNT@YOUR-PROJECT.iam.gserviceaccount.com
gpuWorkers:
  maxReplicas: 4
  nodeSelector:
    cloud.google.com/gke-accelerator: nvidia-h100-80gb
  scratchClass: premium-rwo
gc:
  enabled: true
