# Stands for a user's own Collector, into which audit-route.yaml is merged.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:MAF_AUDIT_OTLP_GRPC}
      http:
        endpoint: ${env:MAF_AUDIT_OTLP_HTTP}

exporters:
  file:
    path: existing.jsonl
    rotation: {max_backups: 1}

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [file]
