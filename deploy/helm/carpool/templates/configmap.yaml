apiVersion: v1
kind: ConfigMap
{{ include "carpool.metadata" . }}
data:
  server.toml: {{ include "carpool.config" . | toYaml | indent 2 | trim }}
