# A Target that loads into Treasure Data. See docs/warehouses/treasure-data.md for the required grants.
#
# Create its Secret first:
#   kubectl create secret generic treasure-data --from-literal key=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: treasure-data
spec:
  treasureData:
    endpoint: https://api.treasuredata.com
    apiKeyFrom: {name: treasure-data, key: key}
