{{- $models := .Values.models }}
{{- $sources := $models.sources | default ($models.volume | empty | ternary list (list "/models")) }}
{{- $configured := false }}
{{- range (.Values.config | default dict).models }}
  {{- $configured = or $configured (. | default dict).path }}
{{- end }}
{{- if not (or $sources $configured) }}
  {{- fail "there is nothing to serve; set models.volume or models.sources" }}
{{- end }}
{{- $secrets := include "carpool.secrets" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
{{ include "carpool.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy: {{ toJson .Values.strategy }}
  {{- with .Values.probes.startup }}
  # A rollout has not failed while its pods are still within their time to load.
  progressDeadlineSeconds: {{ mul .periodSeconds .failureThreshold | add 600 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "carpool.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "carpool.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # Most of the server's settings are read only when it starts.
        checksum/config: {{ include "carpool.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "carpool.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "carpool.gracePeriod" . }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $field, $value := pick .Values "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "carpool.selector" . | nindent 14 }}
      containers:
        - name: carpool
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [carpool]
          args:
            - serve
            - --config=/etc/carpool/server.toml
            {{- range $sources }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          {{- range $kind, $probe := .Values.probes }}
          {{- if $probe }}
          {{ $kind }}Probe:
            httpGet: {path: {{ quote $probe.path }}, port: http, scheme: {{ include "carpool.scheme" $ | upper }}}
            {{- omit $probe "path" | toYaml | nindent 12 }}
          {{- end }}
          {{- end }}
          {{- if .Values.preStopSeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote .Values.preStopSeconds }}]}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/carpool, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if $models.volume }}
            - {name: models, mountPath: /models, subPath: {{ quote $models.subPath }}, readOnly: true}
            {{- end }}
            {{- range $folder, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $folder }}, mountPath: /run/carpool/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "carpool.name" . }}}}
        - {name: cache, emptyDir: {{ toJson $models.cache }}}
        - {name: tmp, emptyDir: {}}
        {{- with $models.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- range $folder, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $folder }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}
        {{- end }}
