{{/* A RayCluster's spec. It takes `root`, and `live`: the cluster as it is now, if it exists. */}}
{{- define "aios.clusterSpec" -}}
{{- $values := .root.Values -}}
{{- $gpu := deepCopy $values.gpuWorkers -}}
{{- /* These defaults are not in values.yaml: two follow gpusPerPod, and Helm would merge the selector with the user's. */ -}}
{{- $_ := set $gpu "cpus" ($gpu.cpus | default (mul 8 $gpu.gpusPerPod)) -}}
{{- $_ := set $gpu "memory" ($gpu.memory | default (printf "%dGi" (mul 96 $gpu.gpusPerPod))) -}}
{{- if not (kindIs "map" $gpu.nodeSelector) -}}
  {{- $_ := set $gpu "nodeSelector" (dict "nvidia.com/gpu.product" "NVIDIA-H100-80GB-HBM3") -}}
{{- end -}}
rayVersion: {{ quote .root.Chart.Annotations.rayVersion }}
authOptions:
  mode: token
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  imagePullPolicy: {{ $values.image.pullPolicy }}
  securityContext: {{- include "aios.containerSecurity" dict | nindent 4 }}
headGroupSpec:
  serviceType: ClusterIP
  rayStartParams: {{- include "aios.startParams" (list $values.head 0 0) | nindent 4 }}
  template: {{- include "aios.pod" (dict "root" .root "role" "head" "group" $values.head "container" (dict "name" "ray-head")) | nindent 4 }}
workerGroupSpecs:
  {{- include "aios.workers" (merge (dict "role" "cpu" "group" $values.cpuWorkers) .) | nindent 2 }}
  {{- include "aios.workers" (merge (dict "role" "gpu" "group" $gpu) .) | nindent 2 }}
{{- end }}

{{/* Takes a group's values, and the CPUs and GPUs that it offers. Neither text nor tokens pass through the object store. */}}
{{- define "aios.startParams" -}}
{{- $offered := dict "num-cpus" (index . 1 | int | toString) "num-gpus" (index . 2 | int | toString) -}}
{{ merge $offered (first .).rayStartParams (dict "object-store-memory" "500000000") | toYaml }}
{{- end }}

{{/*
The list of groups is replaced as a whole, and the autoscaler writes to it too. So an upgrade repeats what the
autoscaler has set, and spells out the API server's defaults: any difference would be a conflict.
*/}}
{{- define "aios.workers" -}}
{{- $now := dict -}}
{{- range dig "spec" "workerGroupSpecs" list .live -}}
  {{- if eq .groupName $.role }}{{ $now = . }}{{ end -}}
{{- end -}}
{{- $group := .group -}}
{{- $onGpus := eq .role "gpu" -}}
{{- if and $onGpus (gt (int $now.replicas) (max $group.maxReplicas $now.minReplicas)) -}}
  {{- fail (printf "gpuWorkers.maxReplicas is %v, but %v GPU pods are in use. Upgrade when their jobs have ended." $group.maxReplicas $now.replicas) -}}
{{- end -}}
{{- if int $group.maxReplicas -}}
- groupName: {{ .role }}
  replicas: {{ max $group.minReplicas (min (int $now.replicas) $group.maxReplicas) }}
  minReplicas: {{ int $group.minReplicas }}
  maxReplicas: {{ int $group.maxReplicas }}
  idleTimeoutSeconds: {{ int $group.idleSeconds }}
  numOfHosts: 1
  {{- with pick $now "scaleStrategy" "priority" }}{{ toYaml . | nindent 2 }}{{ end }}
  rayStartParams: {{- include "aios.startParams" (list $group ($onGpus | ternary 0 $group.cpus) $group.gpusPerPod) | nindent 4 }}
  template: {{- include "aios.pod" (dict "root" .root "role" .role "group" $group "container" (dict "name" "ray-worker")) | nindent 4 }}
{{- end -}}
{{- end }}
