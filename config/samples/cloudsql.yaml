# A River that reads from Google Cloud SQL for PostgreSQL. It loads into the Target from quickstart.yaml.
#
# 1. Set the database flag cloudsql.logical_decoding = on. This restarts the instance.
# 2. Create the role as the user postgres. In this example, the role app owns the tables:
#      CREATE ROLE tailrace LOGIN REPLICATION PASSWORD '...' IN ROLE cloudsqlsuperuser, app;
#    Membership in app also lets tailrace alter and drop those tables. See docs/source.md for a role with fewer privileges.
# 3. Download the instance's server CA certificate, and create the Secret:
#      kubectl create secret generic cloudsql --from-literal password=... --from-file ca.pem=server-ca.pem
# 4. Replace PRIVATE-IP with the instance's private IP address. The URL uses sslmode=verify-ca because the server's
#    certificate does not include that address.
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: cloudsql
spec:
  source:
    postgres:
      url: postgres://tailrace@PRIVATE-IP/shop?sslmode=verify-ca
      passwordFrom: {name: cloudsql, key: password}
      tls:
        caFrom: {name: cloudsql, key: ca.pem}
      walBudget: {limit: 50Gi}
  target: {name: warehouse, schema: cloudsql}
  maxLag: 10m
  tables:
    - name: public.*
