apiVersion: v1
kind: Service
{{ include "carpool.metadata" . }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "carpool.selector" . | nindent 4 }}
  ports:
    {{- include "carpool.servicePorts" . | nindent 4 }}
---
# Its name resolves to every ready pod, so that a gRPC client can spread its calls over them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "carpool.name" . }}-headless
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "carpool.labels" . | nindent 4 }}
    app.kubernetes.io/component: headless
spec:
  clusterIP: None
  selector:
    {{- include "carpool.selector" . | nindent 4 }}
  ports:
    {{- include "carpool.servicePorts" . | nindent 4 }}
