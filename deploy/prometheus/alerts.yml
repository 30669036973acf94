# The first two rules expect "carpool" in the job's name, as the Helm chart and Compose give it.
groups:
  - name: carpool
    rules:
      - alert: CarpoolDown
        expr: max by (namespace, job) (up{job=~".*carpool.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server of {{ $labels.job }} answers Prometheus.

      - alert: CarpoolReplicaDown
        expr: up{job=~".*carpool.*"} == 0 and on (namespace, job) up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: CarpoolRestarting
        expr: changes(carpool_process_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes."
          description: Look for a memory limit, or for the reason that /v2/health/live gives.

      - alert: CarpoolServesNothing
        expr: >-
          carpool_process_start_time_seconds
          unless on (namespace, job, instance) carpool_model_state{state="ready"}
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no model to serve."
          description: Check its volume or URLs. Its log names the cause.

      - alert: CarpoolModelFailedToLoad
        expr: count by (namespace, job, model, version) (carpool_model_state{state="failed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Version {{ $labels.version }} of {{ $labels.model }} does not load.
          description: The log names the cause. An older version, if there is one, still serves.

      - alert: CarpoolModelErrors
        expr: >-
          sum by (namespace, job, model) (
            rate(carpool_requests_total{status=~"INTERNAL|FAILED_PRECONDITION"}[5m]))
          / sum by (namespace, job, model) (rate(carpool_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."
          description: These are the model's faults, not its callers'. The log has tracebacks.

      - alert: CarpoolOverloaded
        expr: >-
          sum by (namespace, job, model) (
            rate(carpool_dropped_total{reason=~"queue_full|refused|hopeless|expired"}[5m]))
          / sum by (namespace, job, model) (rate(carpool_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} sheds {{ $value | humanizePercentage }} of its requests."
          description: Its queue is full, or deadlines cannot be met. Add replicas.

      - alert: CarpoolSlowQueue
        expr: >-
          histogram_quantile(0.99,
            sum by (namespace, job, model, le) (rate(carpool_queue_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }} at p99.
          description: Add replicas, or raise the model's instances if its pool has idle threads.

      - alert: CarpoolVersionWithdrawn
        expr: max by (namespace, job, model, version) (carpool_version_withdrawn) > 0
        labels: {severity: warning}
        annotations:
          summary: Version {{ $labels.version }} of {{ $labels.model }} has lost its share of the traffic.
          description: It failed more often than the others. The log and the status page have the counts.

      - alert: CarpoolOverMemoryBudget
        expr: carpool_memory_used_bytes > (carpool_memory_budget_bytes > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds more than its memory_budget."
          description: The models that are busy, or that may not be unloaded, do not fit.

      - alert: CarpoolModelsChurning
        expr: sum by (namespace, job, instance) (rate(carpool_sleeps_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps unloading models that are then called again."
          description: Raise memory_budget or idle_unload_s, or divide the models among servers.

      - alert: CarpoolStalled
        expr: >-
          min_over_time(carpool_queued_rows[2m]) > 0
          and rate(carpool_compute_seconds_count[2m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} has a queue and finishes no run."
          description: A model is hung, or others hold every thread of its pool.

      - alert: CarpoolLaneFull
        expr: rate(carpool_lane_lag_seconds_sum[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes gRPC requests as fast as one process can."
          description: More cores will not help. Add replicas, or have callers use streams.

      - alert: CarpoolCpuThrottled
        expr: rate(carpool_cpu_throttled_seconds_total[5m]) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is held back by its CPU limit."
          description: Raise the limit, or lower the threads of its pools.

      - alert: CarpoolWorkerCrashing
        expr: sum by (namespace, job, model) (increase(carpool_worker_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: The worker processes of {{ $labels.model }} keep being replaced.
          description: The model crashes, runs out of memory or passes its run_timeout_s.

      - alert: CarpoolFileDescriptors
        expr: carpool_process_open_fds / carpool_process_max_fds > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is close to its limit on open files."
          description: Each connection takes one. Raise the limit, or have callers share clients.

      - alert: CarpoolStreamsNearLimit
        expr: carpool_live_streams / carpool_max_streams > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has nearly as many live streams as it may."
          description: New ones will be refused. Add replicas, or raise execution.max_streams.

      - alert: CarpoolSequencesNearLimit
        expr: carpool_live_sequences / carpool_max_sequences > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has nearly as many live sequences as it may."
          description: New ones will be refused. Add replicas, or raise sequence.max_sequences.
