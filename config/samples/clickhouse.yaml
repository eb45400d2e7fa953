# ClickHouse as a Target. docs/warehouses/clickhouse.md has the grants that it needs.
#
#   kubectl create secret generic clickhouse --from-literal password=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: clickhouse
spec:
  clickhouse:
    url: https://clickhouse.example.com:8443
    user: tailrace
    passwordFrom: {name: clickhouse, key: password}
