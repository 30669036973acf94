# For `promtool test rules`. Each case has series that must fire an alert, beside ones that nearly do.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a lost replica warns, and losing all of them pages once
    interval: 1m
    input_series:
      - {series: 'up{job="a-carpool", instance="one"}', values: 0x20}
      - {series: 'up{job="a-carpool", instance="two"}', values: 1x9 0x10}
      - {series: 'up{job="database", instance="three"}', values: 0x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
    alert_rule_test:
      - alertname: CarpoolReplicaDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: a-carpool, instance: one}
            exp_annotations: {summary: one does not answer Prometheus.}
      - {alertname: CarpoolDown, eval_time: 11m}
      - {alertname: CarpoolReplicaDown, eval_time: 12m}
      - alertname: CarpoolDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: a-carpool}
            exp_annotations: {summary: No server of a-carpool answers Prometheus.}

  - name: processes and loading
    interval: 1m
    input_series:
      - {series: 'carpool_process_start_time_seconds{instance="looping"}', values: 1 2 3 4x40}
      - {series: 'carpool_process_start_time_seconds{instance="fine"}', values: 1 2 3x40}
      - {series: 'carpool_model_state{instance="looping", model="m", version="2", state="failed"}', values: 1x40}
      - {series: 'carpool_model_state{instance="fine", model="m", version="2", state="failed"}', values: 1x40}
      - {series: 'carpool_model_state{instance="fine", model="m", version="1", state="ready"}', values: 1x40}
      - {series: 'carpool_process_open_fds{instance="looping"}', values: 810x40}
      - {series: 'carpool_process_open_fds{instance="fine"}', values: 790x40}
      - {series: 'carpool_process_max_fds{instance="looping"}', values: 1000x40}
      - {series: 'carpool_process_max_fds{instance="fine"}', values: 1000x40}
      - {series: 'carpool_worker_restarts_total{model="thrice"}', values: 0x10 1 2 3x20}
      - {series: 'carpool_worker_restarts_total{model="twice"}', values: 0x10 1 2x20}
    alert_rule_test:
      - alertname: CarpoolRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: looping}
            exp_annotations:
              summary: looping restarted 3 times in 30 minutes.
              description: Look for a memory limit, or for the reason that /v2/health/live gives.
      - alertname: CarpoolModelFailedToLoad
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations:
              summary: Version 2 of m does not load.
              description: The log names the cause. An older version, if there is one, still serves.
      - alertname: CarpoolFileDescriptors
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: looping}
            exp_annotations:
              summary: looping is close to its limit on open files.
              description: Each connection takes one. Raise the limit, or have callers share clients.
      - alertname: CarpoolWorkerCrashing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: thrice}
            exp_annotations:
              summary: The worker processes of thrice keep being replaced.
              description: The model crashes, runs out of memory or passes its run_timeout_s.
      - {alertname: CarpoolServesNothing, eval_time: 29m}
      - alertname: CarpoolServesNothing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: looping}
            exp_annotations:
              summary: looping has no model to serve.
              description: Check its volume or URLs. Its log names the cause.

  - name: callers' mistakes and cancellations page nobody
    interval: 1m
    input_series:
      - {series: 'carpool_requests_total{model="broken", status="OK"}', values: 0+950x20}
      - {series: 'carpool_requests_total{model="broken", status="INTERNAL"}', values: 0+50x20}
      - {series: 'carpool_requests_total{model="busy", status="OK"}', values: 0+800x20}
      - {series: 'carpool_requests_total{model="busy", status="UNAVAILABLE"}', values: 0+200x20}
      - {series: 'carpool_dropped_total{model="busy", reason="queue_full"}', values: 0+200x20}
      - {series: 'carpool_requests_total{model="fine", status="INVALID_ARGUMENT"}', values: 0+500x20}
      - {series: 'carpool_requests_total{model="fine", status="CANCELLED"}', values: 0+491x20}
      - {series: 'carpool_requests_total{model="fine", status="INTERNAL"}', values: 0+9x20}
      - {series: 'carpool_dropped_total{model="fine", reason="cancelled"}', values: 0+491x20}
    alert_rule_test:
      - alertname: CarpoolModelErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: broken}
            exp_annotations:
              summary: broken fails 5% of its requests.
              description: These are the model's faults, not its callers'. The log has tracebacks.
      - alertname: CarpoolOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: busy}
            exp_annotations:
              summary: busy sheds 20% of its requests.
              description: Its queue is full, or deadlines cannot be met. Add replicas.

  - name: queues
    interval: 1m
    input_series:
      - {series: 'carpool_queue_seconds_bucket{model="slow", le="0.5"}', values: 0+98x20}
      - {series: 'carpool_queue_seconds_bucket{model="slow", le="1.0"}', values: 0+100x20}
      - {series: 'carpool_queue_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'carpool_queue_seconds_bucket{model="fine", le="0.5"}', values: 0+100x20}
      - {series: 'carpool_queue_seconds_bucket{model="fine", le="+Inf"}', values: 0+100x20}
      - {series: 'carpool_queued_rows{instance="one", model="hung"}', values: 9x20}
      - {series: 'carpool_compute_seconds_count{instance="one", model="hung"}', values: 7x20}
      - {series: 'carpool_queued_rows{instance="one", model="slow"}', values: 9x20}
      - {series: 'carpool_compute_seconds_count{instance="one", model="slow"}', values: 0+1x20}
      - {series: 'carpool_queued_rows{instance="one", model="idle"}', values: 0x20}
      - {series: 'carpool_compute_seconds_count{instance="one", model="idle"}', values: 7x20}
    alert_rule_test:
      - alertname: CarpoolSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: Requests for slow wait 750ms at p99.
              description: Add replicas, or raise the model's instances if its pool has idle threads.
      - alertname: CarpoolStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: one, model: hung}
            exp_annotations:
              summary: hung on one has a queue and finishes no run.
              description: A model is hung, or others hold every thread of its pool.

  - name: what holds up every request
    interval: 1m
    input_series:
      - {series: 'carpool_lane_lag_seconds_sum{instance="full"}', values: 0+55x30}
      - {series: 'carpool_lane_lag_seconds_sum{instance="fine"}', values: 0+53x30}
      - {series: 'carpool_cpu_throttled_seconds_total{instance="full"}', values: 0+16x30}
      - {series: 'carpool_cpu_throttled_seconds_total{instance="fine"}', values: 0+14x30}
    alert_rule_test:
      - alertname: CarpoolLaneFull
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: full takes gRPC requests as fast as one process can.
              description: More cores will not help. Add replicas, or have callers use streams.
      - alertname: CarpoolCpuThrottled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: full is held back by its CPU limit.
              description: Raise the limit, or lower the threads of its pools.

  - name: more models than fit
    interval: 1m
    input_series:
      - {series: 'carpool_memory_used_bytes{instance="over"}', values: 101x30}
      - {series: 'carpool_memory_used_bytes{instance="within"}', values: 99x30}
      - {series: 'carpool_memory_used_bytes{instance="none"}', values: 101x30}
      - {series: 'carpool_memory_budget_bytes{instance="over"}', values: 100x30}
      - {series: 'carpool_memory_budget_bytes{instance="within"}', values: 100x30}
      - {series: 'carpool_memory_budget_bytes{instance="none"}', values: 0x30}
      - {series: 'carpool_sleeps_total{instance="over", model="m"}', values: 0+13x30}
      - {series: 'carpool_sleeps_total{instance="within", model="m"}', values: 0+11x30}
    alert_rule_test:
      - {alertname: CarpoolOverMemoryBudget, eval_time: 9m}
      - alertname: CarpoolOverMemoryBudget
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: over}
            exp_annotations:
              summary: over holds more than its memory_budget.
              description: The models that are busy, or that may not be unloaded, do not fit.
      - {alertname: CarpoolModelsChurning, eval_time: 14m}
      - alertname: CarpoolModelsChurning
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: over}
            exp_annotations:
              summary: over keeps unloading models that are then called again.
              description: Raise memory_budget or idle_unload_s, or divide the models among servers.

  - name: rollouts
    interval: 1m
    input_series:
      - {series: 'carpool_version_withdrawn{model="m", version="1"}', values: 0x10}
      - {series: 'carpool_version_withdrawn{model="m", version="2", reason="fails_more_often"}', values: _ _ 1x8}
    alert_rule_test:
      - {alertname: CarpoolVersionWithdrawn, eval_time: 1m}
      - alertname: CarpoolVersionWithdrawn
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations:
              summary: Version 2 of m has lost its share of the traffic.
              description: It failed more often than the others. The log and the status page have the counts.

  - name: streams near their limit
    interval: 1m
    input_series:
      - {series: 'carpool_live_streams{model="full"}', values: 91x10}
      - {series: 'carpool_live_streams{model="fine"}', values: 89x10}
      - {series: 'carpool_max_streams{model="full"}', values: 100x10}
      - {series: 'carpool_max_streams{model="fine"}', values: 100x10}
    alert_rule_test:
      - alertname: CarpoolStreamsNearLimit
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations:
              summary: full has nearly as many live streams as it may.
              description: New ones will be refused. Add replicas, or raise execution.max_streams.

  - name: sequences near their limit
    interval: 1m
    input_series:
      - {series: 'carpool_live_sequences{model="full"}', values: 91x10}
      - {series: 'carpool_live_sequences{model="fine"}', values: 89x10}
      - {series: 'carpool_max_sequences{model="full"}', values: 100x10}
      - {series: 'carpool_max_sequences{model="fine"}', values: 100x10}
    alert_rule_test:
      - alertname: CarpoolSequencesNearLimit
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations:
              summary: full has nearly as many live sequences as it may.
              description: New ones will be refused. Add replicas, or raise sequence.max_sequences.
