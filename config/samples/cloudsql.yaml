# Google Cloud SQL for PostgreSQL. The Target is the one in quickstart.yaml.
#
# 1. Set the flag cloudsql.logical_decoding = on, which restarts the instance.
# 2. As the user postgres, where app owns the tables:
#      CREATE ROLE tailrace LOGIN REPLICATION PASSWORD '...' IN ROLE cloudsqlsuperuser, app;
# 3. With the instance's server CA:
#      kubectl create secret generic cloudsql --from-literal password=... --from-file ca.pem=server-ca.pem
# 4. Give the private IP address. The certificate does not name it, hence verify-ca.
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
