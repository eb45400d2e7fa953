# A River that reads from Amazon Aurora PostgreSQL. It loads into the Target from quickstart.yaml.
#
# 1. Set rds.logical_replication = 1 in the DB cluster parameter group (not the instance's parameter group).
#    Then reboot the writer instance.
# 2. Create the role and the Secret as described in rds.yaml, but name the Secret aurora.
# 3. Replace WRITER-ENDPOINT with the cluster's writer endpoint. A reader instance cannot decode WAL.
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
