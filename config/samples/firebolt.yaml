# A Target that loads into Firebolt. See docs/warehouses/firebolt.md for the required grants.
#
# Create its Secret first:
#   kubectl create secret generic firebolt --from-literal secret=...
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: firebolt
spec:
  firebolt:
    accountName: shop
    engineName: loading
    database: shop
    clientId: SERVICE-ACCOUNT-ID
    clientSecretFrom: {name: firebolt, key: secret}
    location: tailrace_files
    staging:
      url: s3://shop-staging/tailrace
      ambientCredentials: true
  serviceAccountName: loader
