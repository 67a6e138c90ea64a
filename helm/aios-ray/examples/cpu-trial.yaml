# A trial without GPUs, for kind or minikube: about 4 cores and 14 GB. It trains small models on CPUs.
# Load the CPU image onto the nodes, and create a ReadWriteMany claim named aios, or set storage.uri instead.
image:
  tag: 0.2.0-cpu
storage:
  existingClaim: aios
head:
  cpus: 0.5
  memory: 4Gi
cpuWorkers:
  minReplicas: 1
  maxReplicas: 2
  cpus: 1
  memory: 4Gi
gpuWorkers:
  maxReplicas: 0
