# Scrapes a job started with `--nproc-per-node 2 --metrics-port 9464`.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dynamiccl
    static_configs:
      # One target for each rank: its host, and the port plus its local rank.
      - targets: ["127.0.0.1:9464", "127.0.0.1:9465"]
