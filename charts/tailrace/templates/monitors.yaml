{{- if .Values.monitoring.serviceMonitor }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "tailrace.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tailrace.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tailrace.selector" . | nindent 6 }}
  endpoints:
    # Keep the label `namespace` as the River's namespace, instead of replacing it with the operator's.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tailrace.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector: {{ with .Values.watchNamespaces }}{matchNames: {{ toJson . }}}{{ else }}{any: true}{{ end }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: tailrace, app.kubernetes.io/component: worker}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tailrace.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  tailrace.json: {{ .Files.Get "dashboards/tailrace.json" | quote }}
{{- end }}
