# Treasure Data as a Target. docs/warehouses/treasure-data.md has the grants that it needs.
#
#   kubectl create secret generic treasure-data --from-literal key=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: treasure-data
spec:
  treasureData:
    endpoint: https://api.treasuredata.com
    apiKeyFrom: {name: treasure-data, key: key}
