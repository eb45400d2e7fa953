# A Target that loads into Amazon Redshift. See docs/warehouses/redshift.md for the required grants.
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
