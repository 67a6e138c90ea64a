# Generated from helm/aios-ray by scripts/generate_kubernetes.py.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: aios
  labels:
    app.kubernetes.io/name: aios-ray
    app.kubernetes.io/instance: aios
    app.kubernetes.io/version: 0.2.0
spec:
  podSelector:
    matchLabels:
      aios-ray/cluster: aios
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          aios-ray/cluster: aios
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator
      namespaceSelector: {}
    ports:
    - port: 8265
      protocol: TCP
