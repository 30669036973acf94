{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "carpool.metadata" . }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    # Only one of the two Services, or every pod would be counted twice.
    matchLabels:
      {{- include "carpool.selector" . | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    {{- $endpoint := dict "port" "http" "path" "/metrics" "scheme" (include "carpool.scheme" .) }}
    - {{ mergeOverwrite $endpoint .Values.serviceMonitor.endpoint | toJson }}
{{- end }}
