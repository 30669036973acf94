# Values for the prometheus-adapter chart, which turn Carpool's counters into the metrics that the
# Carpool chart can scale on.
rules:
  custom:
    # Seconds waited per second is the mean number of requests waiting (Little's law). Unlike a
    # gauge, it does not depend on the instant of the scrape.
    - seriesQuery: carpool_queue_seconds_sum{namespace!="",pod!=""}
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: .*, as: carpool_waiting_requests}
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))

    # How much of the time the thread that takes gRPC requests is busy. Cheap models fill it first.
    - seriesQuery: carpool_lane_lag_seconds_sum{namespace!="",pod!=""}
      resources: *pods
      name: {matches: .*, as: carpool_lane_percent}
      metricsQuery: 100 * max by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))

    # How much of the time the threads of the busiest pool run models.
    - seriesQuery: carpool_pool_busy_seconds_total{namespace!="",pod!=""}
      resources: *pods
      name: {matches: .*, as: carpool_pool_percent}
      metricsQuery: >-
        100 * max by (<<.GroupBy>>) (
          rate(<<.Series>>{<<.LabelMatchers>>}[1m]) / carpool_pool_threads{<<.LabelMatchers>>})
