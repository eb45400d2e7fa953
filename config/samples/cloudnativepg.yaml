# A CloudNativePG Cluster named shop, in this namespace. The Target is the one in quickstart.yaml.
#
# 1. Its wal_level is logical already. In the Cluster, let the owner of the tables replicate, and, with
#    CloudNativePG 1.27 and PostgreSQL 17 or later, let the slot survive a failover:
#      managed:
#        roles: [{name: app, login: true, replication: true}]
#      replicationSlots:
#        highAvailability: {enabled: true, synchronizeLogicalDecoding: true}
#      postgresql:
#        parameters: {hot_standby_feedback: "on", sync_replication_slots: "on"}
# 2. The Secrets shop-app and shop-ca are CloudNativePG's own. The uri names the Service shop-rw, not a Pooler.
apiVersion: tailrace.dev/v1alpha1
kind: River
metadata:
  name: cloudnativepg
spec:
  source:
    postgres:
      urlFrom: {name: shop-app, key: uri}
      tls:
        caFrom: {name: shop-ca, key: ca.crt}
      walBudget: {limit: 50Gi}
  target: {name: warehouse, schema: cloudnativepg}
  maxLag: 10m
  tables:
    - name: public.*
