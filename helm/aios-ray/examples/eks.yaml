# Amazon EKS: p5.48xlarge nodes (8 H100s), S3 through an IAM role for the ServiceAccount.
# Replace what is in capitals.
image:
  repository: YOUR-REGISTRY/aios-ray
storage:
  uri: s3://YOUR-BUCKET/aios
  region: us-east-1
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::YOUR-ACCOUNT:role/YOUR-ROLE
gpuWorkers:
  maxReplicas: 4
  nodeSelector:
    node.kubernetes.io/instance-type: p5.48xlarge
  # For EFA, the nodes need its device plugin, and the image needs libfabric and the aws-ofi-nccl plugin.
  # Without those, remove these settings: NCCL then uses TCP.
  extraResources:
    vpc.amazonaws.com/efa: 32
    hugepages-2Mi: 5120Mi
  env:
    FI_PROVIDER: efa
gc:
  enabled: true
