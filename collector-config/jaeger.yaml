# Jaeger 2 with traces in memory. Its built-in config would take the Collector's ports.
#   OTEL_TRACES_SAMPLER=always_off jaeger --config jaeger.yaml

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: ${env:JAEGER_HTTP:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_GRPC:-127.0.0.1:16685}

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_OTLP:-127.0.0.1:14317}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

service:
  extensions: [jaeger_storage, jaeger_query]
  telemetry:
    metrics:
      level: none
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
