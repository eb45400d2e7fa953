# Amazon Aurora PostgreSQL. The Target is the one in quickstart.yaml.
#
# 1. In the DB cluster parameter group, not the instance's, set rds.logical_replication = 1, and reboot the writer.
# 2. Make the role as in rds.yaml, and the Secret likewise, under the name aurora.
# 3. Give the cluster's writer endpoint: a reader cannot decode WAL.
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: aurora
spec:
  source:
    postgres:
      url: postgres://tailrace@WRITER-ENDPOINT/shop
      passwordFrom: {name: aurora, key: password}
      tls:
        caFrom: {name: aurora, key: ca.pem}
      walBudget: {limit: 50Gi}
  target: {name: warehouse, schema: aurora}
  maxLag: 10m
  tables:
    - name: public.*
