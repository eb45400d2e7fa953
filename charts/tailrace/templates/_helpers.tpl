{{- define "tailrace.name" -}}
{{ .Release.Name | replace "." "-" }}-operator
{{- end }}

{{- define "tailrace.selector" -}}
app.kubernetes.io/name: tailrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of an object in the release's namespace. */}}
{{- define "tailrace.metadata" -}}
name: {{ include "tailrace.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tailrace.selector" . | nindent 2 }}
{{- end }}

{{- define "tailrace.monitoringMetadata" -}}
{{ include "tailrace.metadata" . }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Includes the namespace, so that releases with the same name in two namespaces do not share a cluster-wide object. */}}
{{- define "tailrace.clusterName" -}}
{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "tailrace.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: {{ include "tailrace.name" . }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
