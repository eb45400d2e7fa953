# Each runs once, so they are safe in Git. docs/tasks.md has them all.
apiVersion: tailrace.dev/v1alpha1
kind: RiverAction
metadata: {name: reload-orders-1}
spec:
  river: {name: shop}
  tables: [public.orders]
  restartHistoricalLoad: {}
---
apiVersion: tailrace.dev/v1alpha1
kind: RiverAction
metadata: {name: verify-1}
spec:
  river: {name: shop}
  verify: {repair: false}
