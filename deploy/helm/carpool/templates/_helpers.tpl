{{/* It always holds "carpool", which the alerts look for in the job, and has room for "-headless". */}}
{{- define "carpool.name" -}}
{{- $release := .Release.Name | replace "." "-" | trunc 46 | trimAll "-" -}}
{{- contains "carpool" $release | ternary $release (printf "%s-carpool" $release) -}}
{{- end -}}

{{- define "carpool.selector" -}}
app.kubernetes.io/name: carpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "carpool.labels" -}}
{{ include "carpool.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{- define "carpool.servicePorts" -}}
- {name: grpc, port: 8500, targetPort: grpc, appProtocol: {{ .Values.tls.secretName | empty | ternary "grpc" "tls" }}}
- {name: http, port: 8501, targetPort: http, appProtocol: {{ include "carpool.scheme" . }}}
{{- end -}}

{{- define "carpool.scheme" -}}
{{ .Values.tls.secretName | empty | ternary "http" "https" }}
{{- end -}}

{{/* The Secrets to mount, by their folder under /run/carpool. */}}
{{- define "carpool.secrets" -}}
tls: {{ .Values.tls.secretName | quote }}
client-ca: {{ .Values.tls.clientCaSecretName | quote }}
tokens: {{ .Values.auth.tokensSecretName | quote }}
management-tokens: {{ .Values.auth.managementTokensSecretName | quote }}
{{- end -}}

{{/* The last 10 seconds are for unloading the models. */}}
{{- define "carpool.gracePeriod" -}}
{{- $config := .Values.config | default dict -}}
{{- $grace := kindIs "invalid" $config.shutdown_grace_s | ternary 30 $config.shutdown_grace_s -}}
{{- addf .Values.preStopSeconds ($config.drain_delay_s | default 0) $grace 10 | ceil | int -}}
{{- end -}}

{{/* It ends with the labels, so that an object can add its own. */}}
{{- define "carpool.metadata" -}}
metadata:
  name: {{ include "carpool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "carpool.labels" . | nindent 4 }}
{{- end -}}
