# Azure SQL as a Target. docs/warehouses/azure-sql.md has the grants that it needs.
#
#   kubectl create secret generic azure-sql --from-literal password=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: azure-sql
spec:
  azureSql:
    server: shop.database.windows.net
    database: analytics
    user: tailrace
    passwordFrom: {name: azure-sql, key: password}
