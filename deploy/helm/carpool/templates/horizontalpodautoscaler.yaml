{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if not (or $scaling.waitingRequests $scaling.lanePercent $scaling.poolPercent $scaling.cpuPercent) }}
  {{- fail "autoscaling needs waitingRequests, lanePercent, poolPercent or cpuPercent" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "carpool.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "carpool.name" . }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    {{- range $name, $target := dict "waiting_requests" $scaling.waitingRequests "lane_percent" $scaling.lanePercent "pool_percent" $scaling.poolPercent }}
    {{- if $target }}
    - type: Pods
      pods:
        metric: {name: carpool_{{ $name }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
    {{- end }}
    {{- with $scaling.cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ . }}}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
