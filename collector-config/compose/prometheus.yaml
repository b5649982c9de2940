global:
  scrape_interval: 15s

scrape_configs:
  - job_name: collector
    honor_labels: true  # keep each application's job and instance, not the Collector's
    static_configs:
      - targets: ["collector:8889"]
