# A Target that loads into Databricks. See docs/warehouses/databricks.md for the required grants.
#
# Create its Secret first:
#   kubectl create secret generic databricks --from-literal secret=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: databricks
spec:
  databricks:
    host: https://dbc-a1b2c3d4-e5f6.cloud.databricks.com
    warehouseId: 1234567890abcdef
    catalog: shop
    clientId: 00000000-0000-0000-0000-000000000000
    clientSecretFrom: {name: databricks, key: secret}
