apiVersion: v1
kind: Namespace
metadata:
  name: tailrace
  labels: {pod-security.kubernetes.io/enforce: restricted}
