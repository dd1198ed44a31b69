# An overlay for compose.yaml: Prometheus on http://127.0.0.1:9090 and Grafana on http://127.0.0.1:3000.
services:
  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    cap_drop: [ALL]
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      # Anyone on this machine may look, and there is no default password to guess.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/qlstm.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro
    depends_on: [prometheus]
    cap_drop: [ALL]
    restart: unless-stopped

volumes:
  prometheus:
