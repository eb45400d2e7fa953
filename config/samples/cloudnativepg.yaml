# A River that reads from a CloudNativePG Cluster named shop in the same namespace.
# It loads into the Target from quickstart.yaml.
#
# 1. CloudNativePG sets wal_level = logical by default. In the Cluster's spec, allow the role that owns the tables
#    to replicate:
#      managed:
#        roles: [{name: app, login: true, replication: true}]
# 2. With CloudNativePG 1.27 or later and PostgreSQL 17 or later, also add these settings, so that the replication
#    slot survives a failover:
#      replicationSlots:
#        highAvailability: {enabled: true, synchronizeLogicalDecoding: true}
#      postgresql:
#        parameters: {hot_standby_feedback: "on", sync_replication_slots: "on"}
#
# CloudNativePG creates the Secrets shop-app and shop-ca. The uri in shop-app points to the Service shop-rw.
# Do not connect through a Pooler.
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
