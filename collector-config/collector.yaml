# The default route: governance spans to an audit sink, whole traces to a viewer, metrics to Prometheus.
#   otelcol-contrib --config collector.yaml

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:MAF_AUDIT_OTLP_GRPC:-127.0.0.1:4317}
      http:
        endpoint: ${env:MAF_AUDIT_OTLP_HTTP:-127.0.0.1:4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

  # A filter drops what matches.
  filter/maf_audit:
    error_mode: propagate
    trace_conditions:
      - scope.name != "maf_audit"

  # The allow-list. If a statement fails, the request is refused rather than stored unscrubbed.
  transform/maf_audit:
    error_mode: propagate
    trace_statements:
      - context: resource
        statements:
          - >-
            keep_keys(resource.attributes, ["service.name", "service.namespace", "service.version",
            "service.instance.id", "deployment.environment.name"])
      - context: scope
        statements:
          - keep_keys(scope.attributes, [])
      - context: span
        statements:
          # One pattern: a backslash at the end of a line joins it to the next.
          - "keep_matching_keys(span.attributes, \"^(\
            gen_ai[.](tool[.]call[.]id|tool[.]name|agent[.]id|agent[.]name)|\
            error[.]type|\
            maf_audit[.](event|reason|gaps|shipped|checkpoint|origin|key|input_identity|enforced_identity)|\
            maf_audit[.](session|occurrence|run|request|halt)[.]id|\
            maf_audit[.](parent[.]run|parent[.]occurrence|resumed[.]run)[.]id|\
            maf_audit[.]decision[.](outcome|enforced|transformed|rule|reason|source)|\
            maf_audit[.](policy[.]version|tool[.]ran|approval[.]approver|workflow[.]name|workflow[.]executor)|\
            maf_audit[.]policy[.]earlier_version|\
            maf_audit[.](memory[.](seen|added)|result[.](action|rule|count))|\
            maf_audit[.]shadow[.](outcome|transformed|rule|source|version)|\
            maf_audit[.]host[.](tenant|user|workflow_id|checkpoint_id|request_id)|\
            maf_audit[.]engine[.](name|input_identity|enforced_identity)|\
            maf_audit[.]run[.](model|instructions|tools)|\
            maf_audit[.](argument|asked)[.].+|\
            maf_audit[.]record[.][0-9]+[.](id|index|body|hash)\
            )$\")"
          - set(span.events, nil)
          - set(span.status.message, "")
          - set(span.trace_state, "")

  # `maf-audit ship` replays spans that a viewer has already been sent.
  filter/maf_audit_shipped:
    error_mode: ignore
    trace_conditions:
      - span.attributes["maf_audit.shipped"] == true

  # Acknowledges at once, so a full viewer queue never makes a client resend what the sink already has.
  # The exporter's own batching cannot replace it: with a dead viewer, clients get 503 or hang.
  batch/viewer:

  transform/metric_labels:
    error_mode: propagate
    metric_statements:
      - context: resource
        statements:
          - >-
            keep_keys(resource.attributes, ["service.name", "service.namespace", "service.version",
            "service.instance.id", "deployment.environment.name"])
      - context: datapoint
        statements:
          - >-
            keep_keys(datapoint.attributes, ["maf_audit.event", "maf_audit.decision.outcome",
            "maf_audit.decision.enforced", "maf_audit.decision.rule", "maf_audit.decision.source",
            "maf_audit.gap", "gen_ai.tool.name"])
            where scope.name == "maf_audit"
          # Agent Framework 1.6 to 1.22 labels its tool histogram with gen_ai.tool.call.id.
          - delete_matching_keys(datapoint.attributes, "(^|[._])(id|identity)$|^gen_ai\\.tool\\.call\\.")
      # Points that differed only by a dropped label would overwrite each other.
      - context: metric
        statements:
          - >-
            aggregate_on_attributes("sum")
            where metric.type != METRIC_DATA_TYPE_GAUGE and metric.type != METRIC_DATA_TYPE_SUMMARY

exporters:
  file/maf_audit:
    path: ${env:MAF_AUDIT_SINK:-.maf-audit/sink}/audit.jsonl
    create_directory: true
    directory_permissions: "0700"  # the files themselves are world-readable
    # Only with rotation does the exporter write before it acknowledges, and append after a restart.
    rotation:
      max_megabytes: 100
      max_backups: 0  # keep every file; the default deletes all but 100

  otlp_grpc/viewer:
    endpoint: ${env:MAF_AUDIT_VIEWER:-127.0.0.1:14317}
    tls:
      insecure: true
    sending_queue:
      sizer: bytes
      queue_size: 67108864
      batch: {sizer: bytes, min_size: 1, max_size: 3145728}  # viewers refuse messages over 4 MiB

  prometheus:
    # Any free port until you name one, so that two Collectors on a machine don't collide.
    endpoint: ${env:MAF_AUDIT_METRICS:-127.0.0.1:0}
    translation_strategy: UnderscoreEscapingWithSuffixes

service:
  telemetry:
    metrics:
      level: none  # `--set service.telemetry.metrics.level=normal` serves the Collector's own on port 8888
  pipelines:
    # No batching and no sampling here: both acknowledge spans that the sink doesn't have.
    traces/maf_audit:
      receivers: [otlp]
      processors: [memory_limiter, filter/maf_audit, transform/maf_audit]
      exporters: [file/maf_audit]
    traces/viewer:
      receivers: [otlp]
      processors: [memory_limiter, filter/maf_audit_shipped, batch/viewer]
      exporters: [otlp_grpc/viewer]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, transform/metric_labels]
      exporters: [prometheus]
