# Snowflake as a Target. docs/warehouses/snowflake.md has the grants that it needs.
#
#   kubectl create secret generic snowflake --from-file key.pem=rsa_key.p8
apiVersion: tailrace.dev/v1alpha1
kind: Target
metadata:
  name: snowflake
spec:
  snowflake:
    account: myorg-myaccount
    user: TAILRACE
    privateKeyFrom: {name: snowflake, key: key.pem}
    database: SHOP
    warehouse: LOADING
    role: TAILRACE
    stage: SHOP.PUBLIC.TAILRACE_FILES
    staging:
      url: s3://shop-staging/tailrace
      ambientCredentials: true
  serviceAccountName: loader
