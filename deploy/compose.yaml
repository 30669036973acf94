# docker compose -f deploy/compose.yaml up --build
# Every port is published on loopback only, because nothing here asks for a password.
name: carpool

services:
  carpool:
    build: ..
    image: carpool
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    volumes:
      - ../examples/digits:/models/digits:ro
      - cache:/cache
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    # Longer than shutdown_grace_s and the unloading after it.
    stop_grace_period: 40s

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/carpool.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/carpool.json:ro
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/carpool.yml:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
