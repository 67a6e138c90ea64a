{{/* KubeRay wants a DNS-1035 label, and a RayJob's 47 characters must hold this name and a suffix of 9. */}}
{{- define "aios.name" -}}
{{- $name := .Values.fullnameOverride | default .Release.Name -}}
{{- if regexMatch "^[a-z][-a-z0-9]{0,37}$" $name -}}
{{ $name }}
{{- else -}}
aios-{{ $name | replace "." "-" | trunc 26 }}-{{ sha256sum $name | trunc 6 }}
{{- end -}}
{{- end }}

{{- define "aios.tag" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{ kindIs "float64" $tag | ternary (int64 $tag) $tag }}
{{- end }}

{{/* The version of aios-ray in the image, as far as the values tell. */}}
{{- define "aios.version" -}}
{{ include "aios.tag" . | regexFind "^v?[0-9]+\\.[0-9]+\\.[0-9]+" | trimPrefix "v" | default .Chart.AppVersion }}
{{- end }}

{{- define "aios.storage" -}}
{{ .Values.storage.uri | trimSuffix "/" | default .Values.storage.mountPath }}
{{- end }}

{{- define "aios.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "aios.name" .) "default") }}
{{- end }}

{{- define "aios.labels" -}}
app.kubernetes.io/name: aios-ray
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ include "aios.version" . | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
