apiVersion: 1
providers:
  - name: qlstm
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
