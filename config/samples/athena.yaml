# Amazon Athena as a Target. docs/warehouses/athena.md has the grants that it needs.
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: athena
spec:
  athena:
    region: eu-west-1
    workGroup: loading
    location: s3://shop-lake/tables
    staging:
      url: s3://shop-staging/tailrace
      ambientCredentials: true
  serviceAccountName: loader
