image:
  # Where you pushed the image that the Dockerfile builds.
  repository: carpool
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give a volume, sources or both.
models:
  # Any volume source, such as `persistentVolumeClaim: {claimName: models}`. It is mounted
  # read-only at /models.
  volume: {}
  subPath: ""
  # `[NAME=]PATH` arguments: URLs, or paths under /models. With none, all of /models is served.
  sources: []
  # The emptyDir that downloads go to, such as `sizeLimit: 20Gi`.
  cache: {}

# The --config file, as YAML. The chart sets the host and ports, and the files of [tls] and [auth].
config:
  log_format: json
  # After SIGTERM, how long to stay unready but serving, for callers that watch the server's health.
  drain_delay_s: 2
  strict_start: true
  shutdown_grace_s: 30
  # A gRPC caller finds new replicas only when it reconnects.
  max_connection_age_s: 300

tls:
  # A Secret with tls.crt and tls.key. Both ports then use TLS.
  secretName: ""
  # A Secret with ca.crt, which callers' certificates must be signed by.
  clientCaSecretName: ""

auth:
  # Each is a Secret with the key `tokens`.
  tokensSecretName: ""
  managementTokensSecretName: ""

# Unless autoscaling is on.
replicaCount: 2

# Keep a CPU limit: the server sizes its thread pools by it, and otherwise by the node's cores.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 2Gi}

# How long a pod goes on serving before SIGTERM, while proxies learn that it is leaving.
preStopSeconds: 5

# The chart adds the port and the scheme.
probes:
  # Half an hour to load, like load_timeout_s.
  startup: {path: /v2/health/ready, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 900}
  readiness: {path: /v2/health/ready, periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 3}
  liveness: {path: /v2/health/live, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}

strategy:
  rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Targets for the average pod; null leaves one out. The first three come from prometheus-adapter,
  # with the rules in deploy/prometheus/adapter-values.yaml.
  waitingRequests: 16
  lanePercent: 80
  poolPercent: null
  cpuPercent: null
  behavior: {}

serviceMonitor:
  enabled: false
  labels: {}
  # Fields of the endpoint, such as tlsConfig and authorization.
  endpoint:
    interval: 15s

prometheusRule:
  # --set-file prometheusRule.rules=deploy/prometheus/alerts.yml
  rules: ""
  labels: {}

serviceAccount:
  # Such as those that grant access to a bucket.
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

env: []
envFrom: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
