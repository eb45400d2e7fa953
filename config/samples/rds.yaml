# Amazon RDS for PostgreSQL. The Target is the one in quickstart.yaml.
#
# 1. In the instance's DB parameter group set rds.logical_replication = 1, and reboot.
# 2. As the master user, where app owns the tables:
#      CREATE ROLE tailrace LOGIN PASSWORD '...' IN ROLE rds_replication, app;
#      GRANT CREATE ON DATABASE shop TO tailrace;
# 3. With the RDS certificate bundle for your region:
#      kubectl create secret generic rds --from-literal password=... --from-file ca.pem=global-bundle.pem
# 4. Give the instance's endpoint, not an RDS Proxy.
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: rds
spec:
  source:
    postgres:
      url: postgres://tailrace@INSTANCE-ENDPOINT/shop
      passwordFrom: {name: rds, key: password}
      tls:
        caFrom: {name: rds, key: ca.pem}
      walBudget: {limit: 50Gi}
  target: {name: warehouse, schema: rds}
  maxLag: 10m
  tables:
    - name: public.*
