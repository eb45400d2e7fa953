# Firebolt as a Target. docs/warehouses/firebolt.md has the grants that it needs.
#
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
