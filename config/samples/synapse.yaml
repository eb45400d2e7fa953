# Azure Synapse as a Target. docs/warehouses/synapse.md has the grants that it needs.
#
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
