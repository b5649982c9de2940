# Merged over collector.yaml: the same traces to a second viewer.

exporters:
  otlp_grpc/second_viewer:
    endpoint: ${env:MAF_AUDIT_SECOND_VIEWER}
    tls:
      insecure: true
    sending_queue:
      sizer: bytes
      queue_size: 67108864
      batch: {sizer: bytes, min_size: 1, max_size: 3145728}

service:
  pipelines:
    traces/viewer:
      exporters: [otlp_grpc/viewer, otlp_grpc/second_viewer]
