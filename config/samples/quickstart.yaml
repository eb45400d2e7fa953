# Replicates the schema public of one PostgreSQL database into the schema shop of another. Create two Secrets first:
#   kubectl create secret generic shop-db --from-literal uri=postgres://USER:PASSWORD@HOST/shop
#   kubectl create secret generic warehouse-db --from-literal uri=postgres://USER:PASSWORD@HOST/warehouse
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: warehouse
spec:
  postgres:
    urlFrom: {name: warehouse-db, key: uri}
---
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: shop
spec:
  source:
    postgres:
      urlFrom: {name: shop-db, key: uri}
  target:
    name: warehouse
    schema: shop
  tables:
    - name: public.*
