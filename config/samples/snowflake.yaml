# A Target that loads into Snowflake. See docs/warehouses/snowflake.md for the required grants.
#
# Create its Secret first:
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
