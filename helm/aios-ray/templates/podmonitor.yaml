{{- if .Values.podMonitor.enabled -}}
{{- $name := include "aios.name" . -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "aios.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      aios-ray/cluster: {{ quote $name }}
      ray.io/is-ray-node: "yes"
  podTargetLabels: [ray.io/cluster]
  podMetricsEndpoints:
    {{- /* KubeRay adds this port to every Ray node. Dedicated clusters share the token. */}}
    - port: metrics
      interval: {{ quote .Values.podMonitor.interval }}
      authorization:
        type: Bearer
        credentials:
          name: {{ quote $name }}
          key: auth_token
{{- end }}
