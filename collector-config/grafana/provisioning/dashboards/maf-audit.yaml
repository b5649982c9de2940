apiVersion: 1

providers:
  - name: maf-audit
    type: file
    options:
      path: /etc/maf-audit/dashboards
