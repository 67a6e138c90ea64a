{{- if .Values.rbac.create -}}
{{- $name := printf "%s-submitter" (include "aios.name" .) -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "aios.labels" . | nindent 4 }}
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, workloads]
    verbs: [list]
{{- with .Values.rbac.submitters }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "aios.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects: {{- toYaml . | nindent 2 }}
{{- end }}
{{- else if .Values.rbac.submitters -}}
{{- fail "rbac.submitters needs the Role that rbac.create makes. Turn that on, or remove them." -}}
{{- end }}
