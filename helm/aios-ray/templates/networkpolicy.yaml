{{- if .Values.networkPolicy.enabled -}}
{{- $name := include "aios.name" . -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "aios.labels" . | nindent 4 }}
spec:
  {{- /* Submitters and the pods of dedicated clusters carry this label too. */}}
  podSelector:
    matchLabels:
      aios-ray/cluster: {{ quote $name }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              aios-ray/cluster: {{ quote $name }}
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
          {{- with .Values.networkPolicy.operatorNamespace }}
          namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote . }}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
      ports:
        - {port: 8265, protocol: TCP}
    {{- if .Values.podMonitor.enabled }}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .Values.podMonitor.prometheusNamespace }}
      ports:
        - {port: 8080, protocol: TCP}
    {{- end }}
    {{- with .Values.networkPolicy.extraIngress }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
