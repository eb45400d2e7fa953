# BigQuery as a Target. docs/warehouses/bigquery.md has the grants that it needs.
#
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
