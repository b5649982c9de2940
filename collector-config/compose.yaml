# A stack to look at, on loopback only: Grafana on port 3000, Jaeger on 16686, OTLP on 4317 and 4318.
name: maf-audit

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/maf-audit/collector.yaml, --config=/etc/maf-audit/second-viewer.yaml]
    # The owner of the sink folder; Docker creates a missing one as root.
    user: "${MAF_AUDIT_UID:-0}"
    cap_drop: [ALL]
    environment:
      MAF_AUDIT_OTLP_GRPC: 0.0.0.0:4317
      MAF_AUDIT_OTLP_HTTP: 0.0.0.0:4318
      MAF_AUDIT_METRICS: 0.0.0.0:8889
      MAF_AUDIT_VIEWER: jaeger:4317
      MAF_AUDIT_SECOND_VIEWER: tempo:4317
      MAF_AUDIT_SINK: /sink
    volumes:
      - ./collector.yaml:/etc/maf-audit/collector.yaml:ro
      - ./compose/second-viewer.yaml:/etc/maf-audit/second-viewer.yaml:ro
      - ../.maf-audit/sink:/sink
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger, tempo]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config=/etc/maf-audit/jaeger.yaml]
    environment:
      JAEGER_OTLP: 0.0.0.0:4317
      JAEGER_HTTP: 0.0.0.0:16686
      OTEL_TRACES_SAMPLER: always_off
    volumes:
      - ./jaeger.yaml:/etc/maf-audit/jaeger.yaml:ro
    ports: ["127.0.0.1:16686:16686"]

  tempo:
    image: grafana/tempo:2.8.1
    command: [-config.file=/etc/maf-audit/tempo.yaml]
    volumes:
      - ./compose/tempo.yaml:/etc/maf-audit/tempo.yaml:ro

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/maf-audit/prometheus.yaml
      # Without it, increase() misses what a series counted before its first scrape: the first denial.
      - --enable-feature=created-timestamp-zero-ingestion
    volumes:
      - ./compose/prometheus.yaml:/etc/maf-audit/prometheus.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor  # a Viewer can't open a trace in Explore
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      # Or it downloads plugins and their signing keys at each start. This version has our data sources built in.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/maf-audit/dashboards/maf-audit.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/maf-audit/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus, tempo]
