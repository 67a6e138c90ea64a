{{- $name := include "aios.name" . -}}
{{- $command := list "ray" "job" "submit" "--address" (printf "http://%s-head-svc:8265" $name) "--" "aios" "check-cluster" (include "aios.version" .) -}}
{{- $token := dict "name" "RAY_AUTH_TOKEN" "valueFrom" (dict "secretKeyRef" (dict "name" $name "key" "auth_token")) -}}
{{- $container := dict "name" "check" "command" $command "env" (list (dict "name" "RAY_AUTH_MODE" "value" "token") $token) -}}
{{- $pod := include "aios.pod" (dict "root" . "role" "test" "container" $container) | fromYaml -}}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
apiVersion: v1
kind: Pod
{{ merge $pod (dict "metadata" (dict "name" (printf "%s-check" $name) "namespace" .Release.Namespace "annotations" $hook)) | toYaml }}
