global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: qfleet
    static_configs:
      # One target for each run: its driver's host and metrics.port.
      - targets: ["ray-head:9464"]
