# TLS and a bearer token on both OTLP ports, for use off loopback.
#   otelcol-contrib --config collector.yaml --config tls.yaml
# Merging replaces lists, so with s3.yaml add: --set 'service.extensions=[file_storage/maf_audit,bearertokenauth]'

extensions:
  bearertokenauth:
    filename: ${env:MAF_AUDIT_TOKEN_FILE}  # one token a line

receivers:
  otlp:
    protocols:
      grpc: &secured
        tls:
          cert_file: ${env:MAF_AUDIT_TLS_CERT}
          key_file: ${env:MAF_AUDIT_TLS_KEY}
          reload_interval: 1h
        auth:
          authenticator: bearertokenauth
      http: *secured

service:
  extensions: [bearertokenauth]
