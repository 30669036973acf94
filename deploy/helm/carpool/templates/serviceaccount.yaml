apiVersion: v1
kind: ServiceAccount
{{ include "carpool.metadata" . }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
