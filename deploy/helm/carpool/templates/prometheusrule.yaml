{{- if .Values.prometheusRule.rules }}
{{- $rules := fromYaml .Values.prometheusRule.rules }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "carpool.metadata" . }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- required "prometheusRule.rules is not a rule file; give it with --set-file" $rules.groups | toYaml | nindent 4 }}
{{- end }}
