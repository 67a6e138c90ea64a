{{- define "aios.jobText" -}}
{{ kindIs "string" .Values.job | ternary .Values.job (toJson .Values.job) }}
{{- end }}

{{/* Named by the job's content alone: an upgrade starts a job only if that has changed. */}}
{{- define "aios.jobName" -}}
{{ include "aios.name" . }}-{{ include "aios.jobText" . | sha256sum | trunc 8 }}
{{- end }}

{{/* The spec of a cluster that one job brings along. It holds no GPU before the job asks for one. */}}
{{- define "aios.dedicatedSpec" -}}
{{- $spec := include "aios.clusterSpec" (dict "root" . "live" dict) | fromYaml -}}
{{- $_ := set $spec.authOptions "secretName" (include "aios.name" .) -}}
{{- range $spec.workerGroupSpecs -}}
  {{- if eq .groupName "gpu" }}{{ $_ := set (set . "minReplicas" 0) "replicas" 0 }}{{ end -}}
{{- end -}}
{{ toYaml $spec }}
{{- end }}
