# A Target that loads into ClickHouse. See docs/warehouses/clickhouse.md for the required grants.
#
# Create its Secret first:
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
