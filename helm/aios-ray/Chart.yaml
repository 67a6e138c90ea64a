apiVersion: v2
name: aios-ray
description: A shared Ray cluster that tokenizes once on CPUs and fine-tunes on H100s. Needs the KubeRay operator.
type: application
kubeVersion: ">=1.27.0-0"
# scripts/generate_kubernetes.py copies these three versions from pyproject.toml.
version: 0.2.0
appVersion: 0.2.0
annotations:
  rayVersion: 2.61.0
