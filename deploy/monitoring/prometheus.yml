global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: qlstm
    # Each address of this name is a replica. A load balancer would mix their counters.
    dns_sd_configs:
      - names: [qlstm]
        type: A
        port: 8000
        refresh_interval: 10s
