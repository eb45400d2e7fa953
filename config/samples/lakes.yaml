# Three Targets that write to a bucket (plain files, Iceberg and Delta Lake), and a River that loads the Iceberg one.
# To use another, change the River's target.name. See docs/lakes.md.
#
# Replace BUCKET with your bucket's name, and create the Secret first:
#   kubectl create secret generic lake --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=... \
#     --from-literal AWS_REGION=eu-west-1
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: files
spec:
  files:
    url: s3://BUCKET/files
    credentialsFrom: {name: lake}
    format: Parquet
---
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: iceberg
spec:
  iceberg:
    url: s3://BUCKET/iceberg
    credentialsFrom: {name: lake}
    catalog:
      glue: {region: eu-west-1}
---
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: delta
spec:
  delta:
    url: s3://BUCKET/delta
    credentialsFrom: {name: lake}
    retention: 24h
---
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: shop-lake
spec:
  source:
    postgres:
      urlFrom: {name: shop-db, key: uri}
  target: {name: iceberg, schema: shop}
  schedule: "@every 5m"
  tables:
    - name: public.*
