# Sends the audit route to S3-compatible storage in place of files, through a queue on disk.
#   MAF_AUDIT_S3_BUCKET=audit otelcol-contrib --config collector.yaml --config s3.yaml
# Credentials come from the AWS SDK's usual sources, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.

extensions:
  file_storage/maf_audit:
    directory: ${env:MAF_AUDIT_QUEUE:-.maf-audit/queue}
    create_directory: true
    directory_permissions: "0700"
    fsync: true

exporters:
  awss3/maf_audit:
    s3uploader:
      s3_bucket: ${env:MAF_AUDIT_S3_BUCKET}
      s3_prefix: ${env:MAF_AUDIT_S3_PREFIX:-maf-audit}
      region: ${env:AWS_REGION:-us-east-1}
      endpoint: ${env:MAF_AUDIT_S3_ENDPOINT:-}
      s3_force_path_style: ${env:MAF_AUDIT_S3_PATH_STYLE:-false}
      s3_partition_format: "%Y/%m/%d/%H"
      s3_partition_timezone: UTC
      unique_key_func_name: uuidv7  # the default, a small random number, can overwrite an object
    timeout: 60s
    sending_queue:
      enabled: true
      storage: file_storage/maf_audit
      sizer: bytes
      queue_size: 4294967296
      block_on_overflow: true
      batch: {sizer: bytes, min_size: 4194304, flush_timeout: 1s}
    retry_on_failure:
      max_elapsed_time: 0  # never give up

service:
  extensions: [file_storage/maf_audit]
  pipelines:
    traces/maf_audit:
      exporters: [awss3/maf_audit]
