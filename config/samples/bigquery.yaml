# A Target that loads into BigQuery. See docs/warehouses/bigquery.md for the required grants.
#
# Create its Secret first:
#   kubectl create secret generic bigquery --from-file key.json=service-account.json
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: bigquery
spec:
  bigquery:
    project: shop-analytics
    location: EU
    keyFrom: {name: bigquery, key: key.json}
