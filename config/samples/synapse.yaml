# A Target that loads into Azure Synapse. See docs/warehouses/synapse.md for the required grants.
#
# Create its Secret first:
#   kubectl create secret generic synapse --from-literal password=... \
#     --from-literal AZURE_STORAGE_ACCOUNT_NAME=... --from-literal AZURE_STORAGE_ACCOUNT_KEY=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: synapse
spec:
  synapse:
    server: shop.sql.azuresynapse.net
    database: analytics
    user: tailrace
    passwordFrom: {name: synapse, key: password}
    staging:
      url: az://staging/tailrace
      credentialsFrom: {name: synapse}
