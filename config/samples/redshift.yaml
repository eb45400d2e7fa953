# Amazon Redshift as a Target. docs/warehouses/redshift.md has the grants that it needs.
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: redshift
spec:
  redshift:
    region: eu-west-1
    workgroupName: analytics
    database: shop
    staging:
      url: s3://shop-staging/tailrace
      ambientCredentials: true
  serviceAccountName: loader
