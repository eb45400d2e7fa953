# A Target that loads into Amazon Athena. See docs/warehouses/athena.md for the required grants.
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
