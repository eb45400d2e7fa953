# Two RiverActions for the River shop: the first resyncs one table, and the second compares the target with the source.
# Each action runs only once per name, so it is safe to keep in Git. See docs/tasks.md for all actions.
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
