# The audit route alone, for a Collector that has a receiver named `otlp`. Paste it in, or merge it:
#   otelcol-contrib --config yours.yaml --config audit-route.yaml
# Then put `filter/maf_audit_shipped` first in your own traces pipelines.

processors:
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

exporters:
  file/maf_audit:
    path: ${env:MAF_AUDIT_SINK:-.maf-audit/sink}/audit.jsonl
    create_directory: true
    directory_permissions: "0700"  # the files themselves are world-readable
    # Only with rotation does the exporter write before it acknowledges, and append after a restart.
    rotation:
      max_megabytes: 100
      max_backups: 0  # keep every file; the default deletes all but 100

service:
  pipelines:
    # No batching and no sampling here: both acknowledge spans that the sink doesn't have.
    traces/maf_audit:
      receivers: [otlp]
      processors: [filter/maf_audit, transform/maf_audit]
      exporters: [file/maf_audit]
