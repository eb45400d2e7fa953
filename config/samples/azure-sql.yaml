# A Target that loads into Azure SQL. See docs/warehouses/azure-sql.md for the required grants.
#
# Create its Secret first:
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
