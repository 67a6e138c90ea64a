{{- if .Values.gc.enabled -}}
{{- $command := list "aios" "cache" "gc" "--storage" (include "aios.storage" .) "--older-than" .Values.gc.olderThan -}}
{{- with .Values.gc.maxSize }}{{ $command = concat $command (list "--max-size" .) }}{{ end -}}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "aios.name" . }}-gc
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "aios.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.gc.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      template: {{- include "aios.pod" (dict "root" . "role" "gc" "container" (dict "name" "gc" "command" $command)) | nindent 8 }}
{{- end }}
